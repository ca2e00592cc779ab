//! The command line: its subcommands and flags, and the library options that they become.
//!
//! The doc comments on the subcommands and flags are the text of `--help`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};

use crate::base::os;
use crate::{Backend, DirectIo, Error, FileChoice, Format, Options, Pattern, PrefetchOptions, Result, Source};

const SOURCES: &str = "\
A SOURCE is a folder, an index or a weight file: a path, s3://bucket/key, gs://bucket/key, az://container/key,
http(s)://host/path, hf://org/name[@revision][/path], oci://host/repository[:tag] or webhdfs://host:port/path.
The cache is in MEGA_CACHE_DIR, by default ~/.cache/mega-loader.";

const MODEL: &str = "A source, which means all its cached versions, or a VERSION from `mega cache ls`";

/// Loads model weights from object storage into memory, through a checked local cache.
#[derive(Parser)]
#[command(name = "mega", bin_name = "mega", version, after_help = SOURCES)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub(super) struct Common {
    /// Print the result, or the failure, as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// Which set of weights to use, if a folder has several: a precision such as fp16, or a quantisation such as Q4_K_M
    #[arg(long, global = true, value_name = "NAME")]
    pub variant: Option<String>,
    /// Use this version, from the cache or the store. On the hub, it may also be a branch, a tag or a commit
    #[arg(long, global = true, value_name = "VERSION")]
    pub revision: Option<String>,
    /// Refuse a model unless its model.sig is by a public key or a root certificate in this PEM file, and its files
    /// match
    #[arg(long, global = true, value_name = "FILE")]
    signed_by: Option<PathBuf>,
    /// Refuse a model unless its model.sig, or else each weight file's MEGA signature, chains to a certificate in this
    /// PEM file
    #[arg(long, global = true, value_name = "FILE")]
    trusted_roots: Option<PathBuf>,
    /// Write a timeline of requests, disk I/O, hashing and copies, to open at ui.perfetto.dev
    #[arg(long, global = true, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Agree to pay for requests, as a Requester Pays bucket demands
    #[arg(long, global = true)]
    requester_pays: bool,
    /// Send no credentials
    #[arg(long, global = true)]
    anonymous: bool,
    /// Fail, rather than use a cached version that the store has not confirmed as the latest
    #[arg(long, global = true)]
    no_stale: bool,
    /// Read a local source through the cache, for a slow mount such as NFS or FUSE
    #[arg(long, global = true)]
    cache_local: bool,
    /// The S3 endpoint; overrides AWS_ENDPOINT_URL and the AWS profile
    #[arg(long, global = true, value_name = "URL")]
    endpoint_url: Option<String>,
    /// Whether reads from disk bypass the page cache: auto, on or off. With off, a prefetch leaves its files in it
    #[arg(long, global = true, value_name = "MODE")]
    direct_io: Option<DirectIo>,
    /// Show no progress
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Show each retry and its cause, and the speed of the network
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Load a model into memory, and report on it
    #[command(after_help = SOURCES)]
    Load(Load),
    /// Bring models onto local disk, and print their folders
    #[command(after_help = SOURCES)]
    Prefetch(Prefetch),
    /// Run a command on a model's local folder, which is not evicted while the command runs
    #[command(after_help = SOURCES)]
    Run(Run),
    /// List a model's tensors and metadata, from its headers alone
    #[command(after_help = SOURCES)]
    Inspect {
        /// The model
        source: PathBuf,
    },
    /// Publish a model with its checksums, from a folder, the hub or a bucket, moving only what has changed
    #[command(after_help = SOURCES)]
    Push(Push),
    /// Write checksums beside a model that is already in a folder or a bucket
    Manifest {
        /// The model
        source: PathBuf,
    },
    /// Check a source against its checksums, and name what is damaged
    #[command(after_help = SOURCES)]
    Verify {
        /// The model
        source: PathBuf,
    },
    /// Write a model into a local folder as MEGA or safetensors
    #[command(after_help = SOURCES)]
    Convert(Convert),
    /// List, remove, pin and check what is cached
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Show which backends work on this machine, why the others do not, and how to fix them
    Doctor,
    /// Print a shell's tab completion script for mega
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub(super) enum CacheCommand {
    /// Print the cache's folder
    Dir,
    /// List the cached models, most recently used first
    #[command(alias = "list")]
    Ls,
    /// Remove models
    #[command(alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "MODEL", help = MODEL)]
        models: Vec<PathBuf>,
        /// Remove them even if they are pinned or in use
        #[arg(short, long)]
        force: bool,
    },
    /// Remove old versions and partly cached models, and evict down to the limit
    Prune {
        /// Evict down to this size instead; 0 removes all that is not pinned or in use
        #[arg(long, value_name = "SIZE")]
        to: Option<String>,
        /// Also remove what has not been used for this long, such as 30d
        #[arg(long, value_name = "TIME")]
        older_than: Option<String>,
        /// Remove nothing, and show what would be removed
        #[arg(long)]
        dry_run: bool,
    },
    /// Protect models from eviction
    Pin {
        #[arg(required = true, value_name = "MODEL", help = MODEL)]
        models: Vec<PathBuf>,
    },
    /// Let models be evicted again
    Unpin {
        #[arg(required = true, value_name = "MODEL", help = MODEL)]
        models: Vec<PathBuf>,
    },
    /// Check the cached blocks of these models, or of all models, against their CRCs
    Verify {
        #[arg(value_name = "MODEL", help = MODEL)]
        models: Vec<PathBuf>,
        /// Fetch the bad blocks again
        #[arg(long)]
        repair: bool,
    },
    /// Print hits, misses, bytes, evictions and repairs as Prometheus text
    Metrics,
}

#[derive(Args)]
pub(super) struct Load {
    /// The model
    pub source: PathBuf,
    /// Where the tensors go: cpu or cuda:N
    #[arg(long, default_value = "cpu")]
    pub device: String,
    /// How bytes get from disk into memory: auto, nogds, gds, mmap, unified, 3fs or dstorage
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// The same as --backend nogds
    #[arg(long, conflicts_with = "backend")]
    nogds: bool,
    /// Load only the tensors whose names match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<Pattern>,
    /// Print the SHA-256 of each loaded tensor
    #[arg(long)]
    pub digest: bool,
    /// Check the whole files first, so that the load is verified with any backend, and with --include
    #[arg(long)]
    pub verify: bool,
}

#[derive(Args)]
pub(super) struct Convert {
    /// The model
    pub source: PathBuf,
    /// The folder to write the weights, config and tokenizer to
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// What to write: mega or safetensors
    #[arg(long, default_value = "mega")]
    pub format: Format,
    /// The maximum size of the tensors in one file
    #[arg(long, value_name = "SIZE", default_value = "5GB")]
    pub shard_size: String,
    /// Compress MEGA tensors with zstd where that saves space; they then load more slowly
    #[arg(long)]
    pub compress: bool,
    /// Replace files in DIR that mega did not write, or that have been edited since
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub(super) struct Push {
    /// The model
    pub source: PathBuf,
    /// The destination: a folder at s3://, gs:// or az://, a tag at oci://, or a path
    #[arg(value_name = "DEST")]
    pub destination: PathBuf,
    /// An earlier version in the same store, to copy unchanged data from and to make patches against
    #[arg(long, value_name = "FOLDER")]
    pub base: Option<PathBuf>,
    /// Also write the weights entropy-coded, so that a cold node fetches about a third less
    #[arg(long)]
    pub pack: bool,
    /// Write the weights only as patches, which only mega can read, and cache them as the next base
    #[arg(long, conflicts_with = "no_patch")]
    pub patch_only: bool,
    /// Write no patches
    #[arg(long)]
    pub no_patch: bool,
    /// Write nothing, and show what would be new, replaced and deleted
    #[arg(long)]
    pub dry_run: bool,
    /// Also delete the files that an earlier push wrote and that are not in SOURCE
    #[arg(long)]
    pub delete: bool,
    /// Replace files even if they are not in DEST's manifest, or differ from it
    #[arg(long)]
    pub force: bool,
    /// Follow symbolic links that lead out of a local SOURCE, wherever they point
    #[arg(long)]
    pub follow_links: bool,
    #[command(flatten)]
    pub files: FileFlags,
}

#[derive(Args)]
pub(super) struct FileFlags {
    /// Take every file of the folder, and leave none out
    #[arg(long)]
    all: bool,
    /// Take only the files whose paths match; may be repeated
    #[arg(long, value_name = "GLOB")]
    files: Vec<Pattern>,
    /// Leave out the files whose paths match; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude_files: Vec<Pattern>,
}

impl FileFlags {
    pub fn choice(&self) -> FileChoice {
        FileChoice { all: self.all, files: self.files.clone(), exclude_files: self.exclude_files.clone() }
    }
}

impl Common {
    /// The source at `path`, with `--variant` and `--revision`.
    pub fn source(&self, path: &Path) -> Source {
        Source::from(path).narrowed(self.variant.as_deref(), self.revision.as_deref())
    }
}

#[derive(Args)]
pub(super) struct Prefetch {
    /// The models
    #[arg(required_unless_present = "list", value_name = "SOURCE")]
    pub sources: Vec<PathBuf>,
    /// A file that lists more sources, one per line
    #[arg(long, value_name = "FILE")]
    pub list: Option<PathBuf>,
    /// Copy the model's files to this folder too
    #[arg(long, value_name = "DIR")]
    pub to: Option<PathBuf>,
    /// With --to: replace files in DIR that mega did not write, or that have been edited since
    #[arg(long, requires = "to")]
    force: bool,
    /// Fetch only the tensors whose names match; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<Pattern>,
    #[command(flatten)]
    fetching: FetchFlags,
    /// Unpin all other models in the cache, once these are cached
    #[arg(long, requires = "pin")]
    pub unpin_others: bool,
    /// Keep running: fetch new versions as they appear, and follow changes to the list
    #[arg(long, conflicts_with_all = ["to", "include", "trace"])]
    pub watch: bool,
    /// How often --watch asks the store about each model
    #[arg(long, value_name = "TIME", default_value = "60s", requires = "watch")]
    pub interval: String,
    /// Where --watch serves /ready, /live and /metrics, such as 0.0.0.0:9464
    #[arg(long, value_name = "ADDRESS", requires = "watch")]
    pub listen: Option<String>,
    /// A shell command that --watch runs for each new version, with MEGA_MODEL_DIR, MEGA_SOURCE and MEGA_VERSION set
    #[arg(long, value_name = "COMMAND", requires = "watch")]
    pub on_change: Option<OsString>,
}

impl Prefetch {
    pub fn options(&self) -> PrefetchOptions {
        PrefetchOptions {
            to: self.to.clone(),
            force: self.force,
            include: self.include.clone(),
            is_for_later: true,
            ..self.fetching.options()
        }
    }
}

#[derive(Args)]
pub(super) struct Run {
    /// The model
    pub source: PathBuf,
    #[command(flatten)]
    pub fetching: FetchFlags,
    /// The command. In its arguments, {} becomes the model's folder, {file} its first weight file, and {{}} two braces
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct FetchFlags {
    #[command(flatten)]
    files: FileFlags,
    /// Check what is already cached, and fetch damaged blocks again (the default)
    #[arg(long, overrides_with = "no_verify")]
    verify: bool,
    /// Trust cached files whose size and modification time are unchanged, without reading them
    #[arg(long, overrides_with = "verify")]
    no_verify: bool,
    /// Protect the model from eviction afterwards
    #[arg(long)]
    pin: bool,
    /// Fetch no faster than this, such as 200MB/s or 2Gbit/s
    #[arg(long, value_name = "RATE")]
    max_bandwidth: Option<String>,
}

impl FetchFlags {
    pub fn options(&self) -> PrefetchOptions {
        let verify = self.verify || !self.no_verify;
        let choice = self.files.choice();
        PrefetchOptions { verify, choice, pin: self.pin, ..PrefetchOptions::default() }
    }
}

impl Cli {
    /// The environment's settings, overridden by the flags.
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::from_env()?;
        options.anonymous |= self.common.anonymous;
        options.endpoint_url = self.common.endpoint_url.clone();
        if let Some(path) = &self.common.signed_by {
            options.set_signed_by(path)?;
        }
        if let Some(path) = &self.common.trusted_roots {
            let read = std::fs::read(os::absolute(path)?).map_err(|error| Error::io("read", path.display(), &error));
            options.trusted_roots = Some(read?);
        }
        options.direct_io = self.common.direct_io.unwrap_or(options.direct_io);
        options.requester_pays |= self.common.requester_pays;
        options.no_stale |= self.common.no_stale;
        options.trace = self.common.trace.is_some();
        options.cache_local |= self.common.cache_local;
        options.tuning.debug_log |= self.common.verbose;
        options.tuning.show_progress &= !self.common.quiet;
        match &self.command {
            Command::Load(Load { nogds: true, .. }) => options.backend = Backend::NoGds,
            Command::Load(Load { backend: Some(name), .. }) => options.backend = name.parse()?,
            Command::Prefetch(Prefetch { fetching, .. }) | Command::Run(Run { fetching, .. }) => {
                if let Some(rate) = &fetching.max_bandwidth {
                    options.set_max_bandwidth(rate)?;
                }
            }
            _ => {}
        }
        Ok(options)
    }
}

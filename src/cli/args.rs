//! The command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};

use crate::{Backend, DirectIo, Error, FileChoice, Format, Options, Pattern, PrefetchOptions, Result, Source};

const SOURCES: &str = "\
A SOURCE is a folder, an index or a weight file: a path, s3://bucket/key, gs://bucket/key, az://container/key,
http(s)://host/path, hf://org/name[@revision][/path] or webhdfs://host:port/path.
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
    /// Print one JSON object, for failures too
    #[arg(long, global = true)]
    pub json: bool,
    /// Which of a folder's sets of weights: a precision such as fp16, or a quantisation such as Q4_K_M
    #[arg(long, global = true, value_name = "NAME")]
    pub variant: Option<String>,
    /// Refuse weight files that lack a MEGA signature leading to a certificate in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    trusted_roots: Option<PathBuf>,
    /// Write a timeline of requests, disk, hashing and copies, for ui.perfetto.dev
    #[arg(long, global = true, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Agree to pay for requests, in a bucket whose owner asks for that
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
    /// The S3 endpoint, ahead of AWS_ENDPOINT_URL and the AWS profile
    #[arg(long, global = true, value_name = "URL")]
    endpoint_url: Option<String>,
    /// Whether reads from disk bypass the page cache: auto, on or off. With off, a prefetch leaves its files there
    #[arg(long, global = true, value_name = "MODE")]
    direct_io: Option<DirectIo>,
    /// Show no progress
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Show each retry and its cause, and the pace of the link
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
    /// Run a command on a model's local folder, which is kept for as long as it runs
    #[command(after_help = SOURCES)]
    Run(Run),
    /// List a model's tensors and metadata, from its headers alone
    #[command(after_help = SOURCES)]
    Inspect {
        /// The model
        source: PathBuf,
    },
    /// Publish a folder with its checksums, moving only what has changed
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
    /// Say which backends work here, why the others do not, and what to do
    Doctor,
    /// Print the script that completes this command in a shell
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
        /// Remove nothing, and show what would go
        #[arg(long)]
        dry_run: bool,
    },
    /// Keep models from eviction
    Pin {
        #[arg(required = true, value_name = "MODEL", help = MODEL)]
        models: Vec<PathBuf>,
    },
    /// Let models be evicted again
    Unpin {
        #[arg(required = true, value_name = "MODEL", help = MODEL)]
        models: Vec<PathBuf>,
    },
    /// Read the cached blocks of these models, or of all, against their CRCs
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
    /// First check the files whole, which covers the backends and partial reads that would be unverified
    #[arg(long)]
    pub verify: bool,
}

#[derive(Args)]
pub(super) struct Convert {
    /// The model
    pub source: PathBuf,
    /// Where it goes, with its config and tokenizer
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// What to write: mega or safetensors
    #[arg(long, default_value = "mega")]
    pub format: Format,
    /// The most bytes of tensors in one file
    #[arg(long, value_name = "SIZE", default_value = "5GB")]
    pub shard_size: String,
    /// Compress with zstd the MEGA tensors that gain from it; they then load more slowly
    #[arg(long)]
    pub compress: bool,
    /// Replace files in DIR that mega did not write, or that have been edited since
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub(super) struct Push {
    /// The model's local folder
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// Where it goes: a folder at s3://, gs:// or az://, or a path
    #[arg(value_name = "DEST")]
    pub destination: PathBuf,
    /// An earlier version in the same store, to copy unchanged data from
    #[arg(long, value_name = "SOURCE")]
    pub base: Option<PathBuf>,
    /// Write nothing, and show what would be new, replaced and deleted
    #[arg(long)]
    pub dry_run: bool,
    /// Also delete the files that an earlier push wrote, and that DIR lacks
    #[arg(long)]
    pub delete: bool,
    /// Replace files that DEST's manifest does not know as they are now
    #[arg(long)]
    pub force: bool,
    /// Follow links that lead out of DIR, wherever to
    #[arg(long)]
    pub follow_links: bool,
    #[command(flatten)]
    pub files: Files,
}

#[derive(Args)]
pub(super) struct Files {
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

impl Files {
    pub fn choice(&self) -> FileChoice {
        FileChoice { all: self.all, files: self.files.clone(), exclude_files: self.exclude_files.clone() }
    }
}

impl Common {
    pub fn source(&self, path: &Path) -> Source {
        Source::from(path).variant(self.variant.as_deref().unwrap_or_default())
    }
}

#[derive(Args)]
pub(super) struct Prefetch {
    /// The models
    #[arg(required_unless_present = "list", value_name = "SOURCE")]
    pub sources: Vec<PathBuf>,
    /// A file with more of them, one a line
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
    fetching: Fetching,
    /// Then take the pins off all other models in the cache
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
    pub fetching: Fetching,
    /// What to run. In any argument, {} becomes the model's folder, {file} its first weight file, and {{}} two braces
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct Fetching {
    #[command(flatten)]
    files: Files,
    /// Read what is cached already, and fetch again what is damaged (the default)
    #[arg(long, overrides_with = "no_verify")]
    verify: bool,
    /// Hand cached files over on their size and time, without reading them
    #[arg(long, overrides_with = "verify")]
    no_verify: bool,
    /// Keep it from eviction afterwards
    #[arg(long)]
    pin: bool,
    /// Fetch no faster than this, such as 200MB/s or 2Gbit/s
    #[arg(long, value_name = "RATE")]
    max_bandwidth: Option<String>,
}

impl Fetching {
    pub fn options(&self) -> PrefetchOptions {
        let (verify, choice) = (self.verify || !self.no_verify, self.files.choice());
        PrefetchOptions { verify, choice, pin: self.pin, ..PrefetchOptions::default() }
    }
}

impl Cli {
    /// The environment's settings, overridden by the flags.
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::from_env()?;
        options.anonymous = self.common.anonymous;
        options.endpoint_url = self.common.endpoint_url.clone();
        if let Some(path) = &self.common.trusted_roots {
            let read = std::fs::read(crate::base::os::absolute(path)?)
                .map_err(|error| Error::io("read", path.display(), &error));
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
                fetching.max_bandwidth.iter().try_for_each(|rate| options.set_max_bandwidth(rate))?;
            }
            _ => {}
        }
        Ok(options)
    }
}

//! The least that a checked, cached load has to do. `benches/loads.py` times it, to show how much a machine allows.
//!
//! Threads receive ranges straight into new memory, compute their CRCs, and write them to files. There is no listing,
//! no parsing, no retry and no table. A `file://` URL stands for a cached file, which is only read and checked.
//!
//! usage: bare crc|sha256 THREADS FOLDER [URL SIZE]...

#[path = "../src/net/gcm.rs"]
mod gcm;
#[path = "../../src/base/sha256/rounds.rs"]
mod rounds;

use std::fs::File;
use std::hint::black_box;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapMut};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use url::{Position, Url};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const REQUEST: usize = 8 << 20;
const PIECE: usize = 256 << 10;

trait Connection: Read + Write {}

impl<T: Read + Write> Connection for T {}

/// A socket that is read through a buffer.
struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(into)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct Request<'a> {
    url: &'a Url,
    file: &'a File,
    offset: usize,
    memory: &'a mut [u8],
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [check, threads, folder, objects @ ..] = &arguments[..] else { return Err("too few arguments".into()) };
    std::fs::create_dir_all(folder)?;
    let mut shards = Vec::new();
    for (number, [url, size]) in objects.as_chunks().0.iter().enumerate() {
        let file = match url.strip_prefix("file://") {
            Some(path) => File::open(path)?,
            None => File::create(format!("{folder}/{number}"))?,
        };
        let memory = MmapMut::map_anon(size.parse()?)?;
        memory.advise(Advice::HugePage)?;
        shards.push((Url::parse(url)?, file, memory));
    }
    let address = shards[0].0.clone();
    let tls = (address.scheme() == "https").then(tls_config).transpose()?;

    let mut requests = Vec::new();
    for (url, file, memory) in &mut shards {
        for (number, memory) in memory.chunks_mut(REQUEST).enumerate() {
            requests.push(Request { url, file, offset: number * REQUEST, memory });
        }
    }
    // The files take turns, since writes to one file wait for each other.
    requests.sort_by_key(|request| request.offset);
    let requests = Mutex::new(requests);
    let work = || -> Result<()> {
        let mut mine = std::iter::from_fn(|| requests.lock().expect("no thread has panicked").pop());
        if address.scheme() == "file" {
            return mine.try_for_each(read);
        }
        let mut connection = BufReader::new(connect(&address, &tls)?);
        mine.try_for_each(|request| fetch(&mut connection, request, check == "sha256"))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads.parse()?).map(|_: usize| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread has panicked"))
    })
}

/// With mega's ciphers, and the certificate in `SSL_CERT_FILE`.
fn tls_config() -> Result<Arc<ClientConfig>> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    if gcm::is_ring_faster() {
        provider.cipher_suites = provider.cipher_suites.into_iter().map(gcm::decrypting_with_ring).collect();
    }
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(std::env::var("SSL_CERT_FILE")?)?)?;
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth().into())
}

fn connect(url: &Url, tls: &Option<Arc<ClientConfig>>) -> Result<Box<dyn Connection>> {
    let socket = TcpStream::connect(url.authority())?;
    socket.set_nodelay(true)?;
    let Some(config) = tls else { return Ok(Box::new(socket)) };
    let host = url.host_str().unwrap_or_default().to_owned();
    let session = ClientConnection::new(config.clone(), host.try_into()?)?;
    Ok(Box::new(StreamOwned::new(session, Buffered(BufReader::with_capacity(PIECE, socket)))))
}

fn read(Request { file, offset, memory, .. }: Request) -> Result<()> {
    for (number, piece) in memory.chunks_mut(PIECE).enumerate() {
        file.read_exact_at(piece, (offset + number * PIECE) as u64)?;
        black_box(crc_fast::crc32_iscsi(piece));
    }
    Ok(())
}

fn fetch(
    connection: &mut BufReader<Box<dyn Connection>>,
    Request { url, file, offset, memory }: Request,
    has_manifest: bool,
) -> Result<()> {
    let (path, host, last) = (&url[Position::BeforePath..], url.authority(), offset + memory.len() - 1);
    let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nRange: bytes={offset}-{last}\r\n\r\n");
    connection.get_mut().write_all(request.as_bytes())?;
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && connection.read_line(&mut head)? > 0 {}
    if !head.starts_with("HTTP/1.1 206") {
        return Err(head.into());
    }
    for (number, piece) in memory.chunks_mut(PIECE).enumerate() {
        connection.read_exact(piece)?;
        black_box(crc_fast::crc32_iscsi(piece));
        if has_manifest {
            // As much work as hashing two replies side by side.
            let (blocks, mut states) = (piece.as_chunks().0, [[0; 8]; 2]);
            let half = blocks.len() / 2;
            rounds::compress_two(states.each_mut(), [&blocks[..half], &blocks[half..2 * half]]);
            black_box(states);
        }
        // Only MinIO, which is the store with TLS, has a checksum of its own.
        if url.scheme() == "https" {
            black_box(crc32fast::hash(piece));
        }
        file.write_all_at(piece, (offset + number * PIECE) as u64)?;
    }
    Ok(())
}

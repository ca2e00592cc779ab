//! Readiness and metrics over HTTP, for Kubernetes and Prometheus.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, UNIX_EPOCH};

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use mega_remote::without_secrets;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use super::{Board, Watched};
use crate::base::error::printable;
use crate::base::options::expected;
use crate::base::runtime::locked;
use crate::cli::console::say;
use crate::ops::upkeep::write_family;
use crate::{Error, ErrorKind, Loader, Progress, Result};

/// Past this, the next connection waits; so idle clients cannot take the descriptors that the work needs.
const MOST_CONNECTIONS: usize = 128;
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);

/// Serves until the result is dropped, on a thread of its own: the loader's may all be waiting for a slow disk.
pub(super) fn start(address: &str, loader: &Loader, board: &Board) -> Result<Runtime> {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|error| Error::io("start", "the server's thread", &error))?;
    let address = address.trim();
    let full = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.into() };
    let bind = async move {
        let listener = TcpListener::bind(full).await?;
        Ok((listener.local_addr()?, listener))
    };
    let (bound, listener) = runtime.block_on(bind).map_err(|error: std::io::Error| {
        let (message, hint) =
            (format!("cannot listen on `{}`: {error}", without_secrets(address)), "choose another address or port");
        match error.kind() {
            std::io::ErrorKind::InvalidInput => expected("--listen", address, "a host and port, such as 0.0.0.0:9464"),
            _ => Error::new(ErrorKind::Io, message, hint),
        }
    })?;
    say(&format!("mega: listening on {bound}"));
    runtime.spawn(serve(listener, loader.clone(), board.clone()));
    Ok(runtime)
}

async fn serve(listener: TcpListener, loader: Loader, board: Board) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (loader, board) = (loader.clone(), board.clone());
        let service = service_fn(move |request| answer(request, loader.clone(), board.clone()));
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        connections.spawn(tokio::time::timeout(LONGEST_CONNECTION, connection));
    }
}

async fn answer<B>(request: Request<B>, loader: Loader, board: Board) -> Result<Response<String>, Infallible> {
    let (status, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, String::new())
        }
        "/live" => (StatusCode::OK, "live\n".into()),
        "/ready" => readiness(&locked(&board)),
        "/metrics" => match loader.cache().metrics().await {
            Ok(cache) => (StatusCode::OK, format!("{cache}{}", metrics(&locked(&board), loader.progress()))),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "there are /ready, /live and /metrics\n".into()),
    };
    let response =
        Response::builder().status(status).header("content-type", "text/plain; version=0.0.4; charset=utf-8");
    Ok(response.body(body).expect("the header is valid"))
}

fn readiness(models: &[Watched]) -> (StatusCode, String) {
    let waiting = models.iter().filter(|model| model.held.is_none());
    let lines: String = waiting.map(|model| format!("not cached: {}\n", printable(&model.wanted.shown()))).collect();
    if lines.is_empty() { (StatusCode::OK, "ready\n".into()) } else { (StatusCode::SERVICE_UNAVAILABLE, lines) }
}

fn metrics(models: &[Watched], progress: Progress) -> String {
    let escaped = |text: &str| printable(text).replace('\\', r"\\").replace('"', "\\\"");
    // Two URLs that differ only in their secrets are one series.
    let each = |value: fn(&Watched) -> u64| {
        BTreeMap::from_iter(models.iter().map(|model @ Watched { wanted, .. }| {
            let (source, variant) = (escaped(&wanted.shown()), escaped(wanted.variant.as_deref().unwrap_or_default()));
            (format!("{{source=\"{source}\",variant=\"{variant}\"}}"), value(model))
        }))
    };
    let one = |value: u64| BTreeMap::from([(String::new(), value)]);
    let succeeded = |model: &Watched| {
        model.confirmed.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default().as_secs()
    };
    let is_ready = models.iter().all(|model| model.held.is_some());
    let families = [
        ("ready", "Whether every listed model is cached.", one(is_ready.into())),
        ("pending_bytes", "What the prefetch in progress has yet to do.", one(progress.total - progress.done)),
        ("model_ready", "Whether the model is cached.", each(|model| model.held.is_some().into())),
        ("model_failures_total", "Prefetches that failed.", each(|model| model.failures)),
        (
            "model_last_success_timestamp_seconds",
            "When the store last confirmed the cached version, or 0.",
            each(succeeded),
        ),
    ];
    let mut text = String::new();
    for (name, help, series) in families {
        _ = write_family(&mut text, &format!("mega_watch_{name}"), help, series);
    }
    text
}

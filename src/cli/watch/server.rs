//! Serves a watch's `/ready`, `/live` and `/metrics` over HTTP, for Kubernetes and Prometheus.
//!
//! The server only reads. Its connections are limited in number and in time, so no client can hold the watch up.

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

use super::state::{SharedModels, WatchedModel};
use crate::base::error::printable;
use crate::base::options::invalid_setting;
use crate::base::runtime::locked;
use crate::cli::console::print_line;
use crate::ops::upkeep::write_family;
use crate::{Error, ErrorKind, Loader, Result};

/// Further connections wait, so that idle clients cannot use up the file descriptors that the prefetches need.
const MAX_CONNECTIONS: usize = 128;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves at `address` until the returned runtime is dropped. The server has a thread of its own, since all the
/// loader's threads may be waiting for a slow disk.
pub(super) fn start(address: &str, loader: &Loader, models: &SharedModels) -> Result<Runtime> {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|error| Error::io("start", "the server's thread", &error))?;
    let address = address.trim();
    let full = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.into() };
    let bind = async move {
        let listener = TcpListener::bind(full).await?;
        Ok((listener.local_addr()?, listener))
    };
    let (bound, listener) = runtime.block_on(bind).map_err(|error: std::io::Error| {
        if error.kind() == std::io::ErrorKind::InvalidInput {
            return invalid_setting("--listen", address, "a host and port, such as 0.0.0.0:9464");
        }
        let message = format!("cannot listen on `{}`: {error}", without_secrets(address));
        Error::new(ErrorKind::Io, message, "choose another address or port").with_source(error)
    })?;
    print_line(&format!("mega: listening on {bound}"));
    runtime.spawn(serve(listener, loader.clone(), models.clone()));
    Ok(runtime)
}

async fn serve(listener: TcpListener, loader: Loader, models: SharedModels) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (loader, models) = (loader.clone(), models.clone());
        let service = service_fn(move |request| answer(request, loader.clone(), models.clone()));
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
    }
}

async fn answer<B>(request: Request<B>, loader: Loader, models: SharedModels) -> Result<Response<String>, Infallible> {
    let (status, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, String::new())
        }
        "/live" => (StatusCode::OK, "live\n".into()),
        "/ready" => readiness(&locked(&models)),
        "/metrics" => match loader.cache().metrics().await {
            Ok(cache) => (StatusCode::OK, format!("{cache}{}", metrics(&locked(&models)))),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "there are /ready, /live and /metrics\n".into()),
    };
    let response =
        Response::builder().status(status).header("content-type", "text/plain; version=0.0.4; charset=utf-8");
    Ok(response.body(body).expect("the header is valid"))
}

/// The answer to `/ready`: success once every model is cached, and until then a list of those that are not.
fn readiness(models: &[WatchedModel]) -> (StatusCode, String) {
    let waiting = models.iter().filter(|model| model.held.is_none());
    let lines: String = waiting.map(|model| format!("not cached: {}\n", printable(&model.listed.shown()))).collect();
    if lines.is_empty() { (StatusCode::OK, "ready\n".into()) } else { (StatusCode::SERVICE_UNAVAILABLE, lines) }
}

/// The watch's own metrics, in Prometheus's text format.
fn metrics(models: &[WatchedModel]) -> String {
    let escaped = |text: &str| printable(text).replace('\\', r"\\").replace('"', "\\\"");
    // The series are keyed by their labels, so two URLs that differ only in their secrets are one series.
    let labels = |WatchedModel { listed, .. }: &WatchedModel| {
        let source = escaped(&listed.shown());
        let variant = escaped(listed.variant.as_deref().unwrap_or_default());
        format!("source=\"{source}\",variant=\"{variant}\"")
    };
    let per_model = |value: fn(&WatchedModel) -> u64| {
        BTreeMap::from_iter(models.iter().map(|model| (format!("{{{}}}", labels(model)), value(model))))
    };
    let version_series = |model: &WatchedModel| {
        Some((format!("{{{},version=\"{}\"}}", labels(model), model.held.as_ref()?.version()), 1))
    };
    let pending = models.iter().map(|model| model.loader.progress()).map(|progress| progress.total - progress.done);
    let single = |value: u64| BTreeMap::from([(String::new(), value)]);
    let last_success = |model: &WatchedModel| {
        model.confirmed_at.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default().as_secs()
    };
    let is_ready = models.iter().all(|model| model.held.is_some());
    let families = [
        ("ready", "Whether every listed model is cached.", single(is_ready.into())),
        ("pending_bytes", "What the prefetches in progress have yet to do.", single(pending.sum())),
        ("model_ready", "Whether the model is cached.", per_model(|model| model.held.is_some().into())),
        ("model_info", "The version that is cached, as a label.", models.iter().filter_map(version_series).collect()),
        (
            "model_on_change_failures_total",
            "Runs of --on-change that failed.",
            per_model(|model| model.command_failures),
        ),
        ("model_failures_total", "Prefetches that failed.", per_model(|model| model.failures)),
        (
            "model_last_success_timestamp_seconds",
            "When the store last confirmed the cached version, or 0.",
            per_model(last_success),
        ),
    ];
    let mut text = String::new();
    for (name, help, series) in families {
        _ = write_family(&mut text, &format!("mega_watch_{name}"), help, series);
    }
    text
}

//! HTTP for all stores. Nothing here knows one store from another.
//!
//! A [`session`] bundles what all requests share. Its [`transport`] sends one request and follows redirects, its
//! [`link`] decides how many requests go at once and how large they are, and [`backoff`] decides when to try again. If
//! a service says how long to wait, [`pause`] holds back all requests to it.

pub(crate) mod address;
pub(crate) mod backoff;
mod direct;
mod dns;
mod gcm;
pub(crate) mod link;
pub(crate) mod outage;
pub(crate) mod pause;
pub(crate) mod payload;
mod pool;
mod proxy;
pub(crate) mod refusal;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod session;
mod sized_body;
mod tls;
pub(crate) mod transport;
pub(crate) mod window;

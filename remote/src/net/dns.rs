//! Looking up the addresses of a store, without a query for each connection.
//!
//! A transfer opens hundreds of connections at once, and in Kubernetes each lookup is about ten queries. But a store's
//! name stands for many servers, of which one answer names only a few. So a small group of connections shares a lookup,
//! and each tries its addresses in another order.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper_util::client::legacy::connect::dns::Name;
use reqwest::dns::{Addrs, Resolve, Resolving};
use tokio::sync::OnceCell;

use crate::util::locked;

/// How many connections share a lookup. S3 answers with eight addresses.
const GROUP_SIZE: usize = 16;
/// How long after its start a lookup may be joined. The system does not tell an answer's lifetime, and S3's is 5 s.
const LIFETIME: Duration = Duration::from_secs(2);

/// The addresses that a lookup has found, or the kind and the text of its error.
type Answer = OnceCell<Result<Vec<SocketAddr>, (io::ErrorKind, String)>>;

/// The latest lookup of each host.
#[derive(Clone, Default)]
pub(super) struct SharedLookups(Arc<Mutex<HashMap<String, Lookup>>>);

struct Lookup {
    began: Instant,
    connections: usize,
    answer: Arc<Answer>,
}

impl Lookup {
    fn can_be_joined(&self, now: Instant) -> bool {
        let has_failed = matches!(self.answer.get(), Some(Err(_)));
        self.connections < GROUP_SIZE && now - self.began < LIFETIME && !has_failed
    }
}

impl SharedLookups {
    /// The answer for a connection to `host` that is opened `now`. It is empty until one of its group has looked it up.
    fn join(&self, host: &str, now: Instant) -> Arc<Answer> {
        let mut lookups = locked(&self.0);
        lookups.retain(|_, lookup| lookup.can_be_joined(now));
        let start = || Lookup { began: now, connections: 0, answer: Arc::default() };
        let lookup = lookups.entry(host.into()).or_insert_with(start);
        lookup.connections += 1;
        lookup.answer.clone()
    }

    fn look_up(&self, host: &str) -> Resolving {
        let (answer, host) = (self.join(host, Instant::now()), host.to_owned());
        Box::pin(async move {
            let look_up = || async {
                let found = tokio::net::lookup_host((&*host, 0)).await;
                found.map(Iterator::collect).map_err(|error| (error.kind(), error.to_string()))
            };
            match answer.get_or_init(look_up).await.clone() {
                Ok(addresses) => Ok(Box::new(shuffled(addresses).into_iter()) as Addrs),
                Err((kind, text)) => Err(io::Error::new(kind, text).into()),
            }
        })
    }
}

/// For reqwest.
impl Resolve for SharedLookups {
    fn resolve(&self, name: reqwest::dns::Name) -> Resolving {
        self.look_up(name.as_str())
    }
}

/// For hyper.
impl tower::Service<Name> for SharedLookups {
    type Response = Addrs;
    type Error = tower::BoxError;
    type Future = Resolving;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Resolving {
        self.look_up(name.as_str())
    }
}

/// `addresses` in random order, except that those of the first one's family stay in front. The system puts the family
/// that this machine can reach first, and the connector tries the other only after a delay.
fn shuffled(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let prefers_v6 = addresses.first().is_some_and(SocketAddr::is_ipv6);
    fastrand::shuffle(&mut addresses);
    addresses.sort_by_key(|address| address.is_ipv6() != prefers_v6);
    addresses
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_burst_of_connections_shares_a_few_lookups() {
        let (lookups, now) = (SharedLookups::default(), Instant::now());
        let answers: Vec<_> = (0..256).map(|_| lookups.join("store", now)).collect();
        assert_eq!(answers.iter().map(Arc::as_ptr).collect::<HashSet<_>>().len(), 16);
    }

    #[test]
    fn a_lookup_is_not_used_for_another_host_or_once_it_is_old_or_has_failed() {
        let (lookups, now) = (SharedLookups::default(), Instant::now());
        let first = lookups.join("store", now);
        assert!(Arc::ptr_eq(&first, &lookups.join("store", now)));
        assert!(!Arc::ptr_eq(&first, &lookups.join("another", now)));
        let second = lookups.join("store", now + LIFETIME);
        assert!(!Arc::ptr_eq(&first, &second));
        second.set(Err((io::ErrorKind::Other, String::new()))).unwrap();
        assert!(!Arc::ptr_eq(&second, &lookups.join("store", now + LIFETIME)));
    }

    #[test]
    fn connections_spread_over_the_addresses_of_the_preferred_family() {
        let [a, b, c, d] = ["[::1]:0", "127.0.0.1:0", "[::2]:0", "127.0.0.2:0"].map(|text| text.parse().unwrap());
        for (answer, expected) in [([a, b, c, d], [a, c]), ([b, a, c, d], [b, d])] {
            let tried_first: HashSet<SocketAddr> = (0..100).map(|_| shuffled(answer.into())[0]).collect();
            assert_eq!(tried_first, expected.into());
        }
    }
}

//! Eviction: choosing what leaves the cache, and removing it while other processes come and go.
//!
//! It starts from an inventory, and has three steps:
//!
//! 1. [`order`] lists what may go, in the order in which it goes. **Change the eviction policy there.**
//! 2. [`plan`] works out which items each candidate frees, given that models share items.
//! 3. [`remove`] deletes them, after checking again that nobody has begun to use them.
//!
//! The first two are pure. [`make_room`] runs the steps when space is short, and [`commands`] when the user asks.

pub(crate) mod commands;
pub(crate) mod make_room;
pub(crate) mod order;
pub(crate) mod plan;
pub(crate) mod remove;

//! The connections, queues and counts that the driver keeps. Nothing here decides anything.

mod backlogs;
pub mod callbacks;
pub mod counters;
pub mod deposits;
pub mod downloads;
pub mod gathering;
pub mod imports;
pub mod links;
pub mod membership;
pub mod rendezvous;
pub mod responses;
pub mod sessions;
pub mod tickets;
pub mod uploads;

/// A number that nobody can guess.
pub fn secret() -> u64 {
    getrandom::u64().expect("the system has no source of randomness")
}

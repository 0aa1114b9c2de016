//! Where the two halves of a direct download meet. Either may come first.
//!
//! JAX does not tell the client package an array's handle. So the package runs a plugin program on
//! the array, with a number of its own choice, and names that *ticket* on its own connection.

use std::collections::hash_map::Entry;

use byway_protocol::{Handle, Ticket};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Tickets(FxHashMap<Ticket, Half>);

enum Half {
    Shown(Handle),
    Awaited(oneshot::Sender<Handle>),
}

impl Tickets {
    /// Notes which array a ticket stands for.
    pub fn show(&mut self, ticket: Ticket, array: Handle) {
        if let Some(Half::Awaited(waiter)) = self.0.remove(&ticket) {
            let _ = waiter.send(array);
        } else {
            self.0.insert(ticket, Half::Shown(array));
        }
    }

    /// The array that a ticket stands for. The wait fails at the session's end.
    pub fn redeem(&mut self, ticket: Ticket) -> oneshot::Receiver<Handle> {
        let (waiter, array) = oneshot::channel();
        match self.0.entry(ticket) {
            Entry::Occupied(entry) => {
                if let Half::Shown(array) = entry.remove() {
                    let _ = waiter.send(array);
                }
            }
            Entry::Vacant(entry) => drop(entry.insert(Half::Awaited(waiter))),
        }
        array
    }
}

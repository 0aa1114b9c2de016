//! The processes that wait for a slot, and the rules for keeping and dropping them.

use std::collections::BTreeMap;
use std::time::Instant;

use byway_controller::{Event, RequestId};
use byway_protocol::{Registration, WorkerId};

use crate::process::Health;
use crate::scenario::HEARTBEAT_TIMEOUT;
use crate::server::Waiter;
use crate::world::World;

pub type Spares = BTreeMap<RequestId, Spare>;

pub struct Spare {
    pub registration: Registration,
    pub health: Health,
    last_heard: Instant,
    /// Whether the controller has been told that its connection has closed.
    has_left: bool,
}

impl World {
    pub fn stand_by(&mut self, id: RequestId) {
        let Some(Waiter::Join(applicant)) = self.server.waiters.get(&id) else {
            panic!("a spare that has not asked to join")
        };
        let (registration, last_heard) = (applicant.registration.clone(), self.server.now);
        let spare = Spare { registration, health: Health::Running, last_heard, has_left: false };
        assert!(self.spares.insert(id, spare).is_none(), "a spare was told so twice");
        self.fabric.counters.count("spare: waits");
    }

    /// How many spares could take this slot, for all that the controller knows.
    pub fn spares_for(&self, slot: WorkerId) -> usize {
        self.spares.values().filter(|spare| self.suits(slot, &spare.registration)).count()
    }

    /// Only a spare that has a slot in a formed cluster must answer, so no other one freezes.
    pub fn break_spare(&mut self) {
        let rng = &mut self.fabric.rng;
        let running =
            Vec::from_iter(self.spares.values_mut().filter(|s| s.health == Health::Running));
        if let Some(spare) = rng.choice(running) {
            let freezes = self.membership.is_formed && rng.bool();
            spare.health = if freezes { Health::Frozen } else { Health::Crashed };
        }
    }

    /// Tells the controller of a spare that has ended.
    pub fn end_spare(&mut self) -> bool {
        let is_due =
            |(_, spare): &(_, &mut Spare)| spare.health == Health::Crashed && !spare.has_left;
        let Some((&id, spare)) = self.spares.iter_mut().find(is_due) else { return false };
        spare.has_left = true;
        self.server.handle(Event::SpareLeft(id));
        true
    }

    pub fn hear_spares(&mut self) {
        for (&id, spare) in self.spares.iter_mut().filter(|(_, s)| s.health == Health::Running) {
            spare.last_heard = self.server.now;
            self.server.handle(Event::SpareHeard(id));
        }
    }

    pub fn check_dropped(&mut self, spare: &Spare) {
        // It is heard just before a beat, which counts against it already.
        let is_silent = self.server.now - spare.last_heard >= HEARTBEAT_TIMEOUT;
        assert!(spare.has_left || is_silent, "an early loss of a spare");
        self.fabric.counters.count(if is_silent { "spare: fell silent" } else { "spare: ended" });
    }

    /// After a heartbeat, no spare is left that is silent or that a free slot would suit.
    pub fn check_spares(&self) {
        let is_silent = |spare: &Spare| self.server.now - spare.last_heard > HEARTBEAT_TIMEOUT;
        assert!(!self.spares.values().any(is_silent), "a late loss of a spare");
        let mut free =
            self.fabric.topology.workers().filter(|slot| self.slots[slot.index()].is_none());
        assert!(free.all(|slot| self.spares_for(slot) == 0), "a spare waits beside a free slot");
    }
}

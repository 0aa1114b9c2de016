//! Decides who takes the next step: one of those who are not blocked, the faster ones more often.

use fastrand::Rng;

/// Some are a hundred times as slow as others.
const SPEEDS: [usize; 3] = [1, 20, 100];

pub struct Race<A> {
    /// By speed. In each group, those that have not been tried in this step come first.
    groups: [Vec<A>; 3],
    untried: [usize; 3],
}

impl<A: Copy> Race<A> {
    pub fn new(actors: impl Iterator<Item = A>, rng: &mut Rng) -> Self {
        let mut groups: [Vec<A>; 3] = Default::default();
        actors.for_each(|actor| groups[rng.usize(..4).min(2)].push(actor));
        Self { groups, untried: [0; 3] }
    }

    pub fn begin_step(&mut self) {
        self.untried = self.groups.each_ref().map(Vec::len);
    }

    /// One that has not been tried in this step.
    pub fn draw(&mut self, rng: &mut Rng) -> Option<A> {
        let slow = self.untried[0] * SPEEDS[0];
        let medium = slow + self.untried[1] * SPEEDS[1];
        let all = medium + self.untried[2] * SPEEDS[2];
        let (group, index) = match (all > 0).then(|| rng.usize(..all))? {
            lot if lot < slow => (0, lot / SPEEDS[0]),
            lot if lot < medium => (1, (lot - slow) / SPEEDS[1]),
            lot => (2, (lot - medium) / SPEEDS[2]),
        };
        self.untried[group] -= 1;
        self.groups[group].swap(index, self.untried[group]);
        Some(self.groups[group][self.untried[group]])
    }
}

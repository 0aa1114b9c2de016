//! A simulated worker as the leader or a member of a team, by the rules of
//! `crates/transport/src/team`.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use byway_protocol::{Command, Lead, Members, OpId, Report, WorkerId};

use crate::fabric::Fabric;
use crate::process::{Health, Message, Process};
use crate::world::World;

#[derive(Default)]
pub struct Team {
    leader: Option<Leader>,
    /// The number of the last shared command.
    newest: Option<u64>,
    /// The connections from leaders. An old one may still have commands in it.
    from_leaders: Vec<Link>,
    /// The launches that came through a leader, with the way back to it.
    owed: BTreeMap<OpId, Link>,
}

struct Leader {
    lead: Lead,
    /// By position in the team.
    links: BTreeMap<usize, Link>,
    launches: BTreeMap<OpId, Progress>,
}

struct Progress {
    silent: Members,
    done: Members,
    micros: u32,
}

/// The connection between a leader and one member.
#[derive(Clone, Default)]
struct Link(Rc<RefCell<LinkState>>);

#[derive(Default)]
struct LinkState {
    commands: VecDeque<Message>,
    /// Each launch's duration, unless the member tells the controller at once how it has ended.
    outcomes: VecDeque<(OpId, Option<u32>)>,
    is_closed: bool,
}

impl Team {
    pub fn lead(&mut self, fabric: &mut Fabric, lead: Lead) {
        let new = Leader { lead, links: BTreeMap::new(), launches: BTreeMap::new() };
        if let Some(old) = self.leader.replace(new) {
            old.links.values().for_each(|link| link.close(fabric));
        }
    }

    pub fn relay_code(&self, message: &Message) {
        if let (Command::Code(chunk), Some(leader)) = (&message.command, &self.leader) {
            let links = leader.links.iter().filter(|link| chunk.relay_to >> link.0 & 1 == 1);
            links.for_each(|(_, link)| link.pass_on(message));
        }
    }

    pub fn close(&mut self, fabric: &mut Fabric) {
        let to_members = self.leader.iter().flat_map(|leader| leader.links.values());
        to_members.chain(&self.from_leaders).for_each(|link| link.close(fabric));
    }

    /// A glitch of the network.
    pub fn break_link(&mut self, fabric: &mut Fabric) {
        if let Some(link) = self.from_leaders.last() {
            fabric.counters.count("fan-out: connection to a leader broke");
            link.close(fabric);
        }
    }
}

impl Process {
    /// Takes a shared command from the controller.
    pub fn take_shared(&mut self, fabric: &mut Fabric, message: Message) {
        let (number, relay_to) = message.shared.expect("it is shared");
        self.team.leader.iter_mut().for_each(|leader| leader.relay(&message, relay_to));
        if Some(number) > self.team.newest {
            if relay_to >> (self.id.worker.0 % fabric.team_size) & 1 == 1 {
                fabric.counters.count("fan-out: command that a leader owed came directly");
            }
            self.team.newest = Some(number);
            self.carry_out(fabric, message);
        }
    }

    /// Takes a command from a leader, or notices that a leader's connection has closed.
    pub fn follow_leader(&mut self, fabric: &mut Fabric) -> bool {
        (0..self.team.from_leaders.len()).any(|index| self.follow(fabric, index))
    }

    /// Takes a member's answer, or notices that a member's connection has closed.
    pub fn listen_to_members(&mut self) -> bool {
        let Some(leader) = &mut self.team.leader else { return false };
        let has_news = |link: &LinkState| link.is_closed || !link.outcomes.is_empty();
        let Some((&member, link)) = leader.links.iter().find(|l| has_news(&l.1.0.borrow())) else {
            return false;
        };
        let (outcome, mut reports) = (link.0.borrow_mut().outcomes.pop_front(), Vec::new());
        if let Some((op, micros)) = outcome {
            reports.extend(leader.heard(member, op, micros));
        } else {
            leader.links.remove(&member);
            reports.push(leader.reaches());
            let open: Vec<OpId> = leader.launches.keys().copied().collect();
            reports.extend(open.into_iter().filter_map(|op| leader.heard(member, op, None)));
        }
        reports.into_iter().for_each(|report| self.report(report));
        true
    }

    /// Sends a worker's report. The end of a launch goes through the leader if the launch has.
    pub fn answer(&mut self, report: Report, payload: Bytes) {
        let (op, micros) = match report {
            Report::Done { op, micros } => (op, Some(micros)),
            Report::Failed(op, _) => (op, None),
            _ => return self.reports.send((report, payload)),
        };
        let is_open = self.team.leader.as_ref().is_some_and(|own| own.launches.contains_key(&op));
        if is_open && micros.is_some() {
            return self.reports.send_later((report, payload));
        }
        let leader = self.team.owed.remove(&op);
        leader.iter().for_each(|leader| leader.answer(op, micros));
        match leader.and(micros) {
            Some(_) => self.reports.send_later((report, payload)),
            None => self.reports.send((report, payload)),
        }
    }

    /// Whether it has been given commands for its members, and has not passed them on.
    pub fn owes_commands(&self) -> bool {
        let is_relayed = |message: &Message| message.shared.is_some_and(|(_, to)| to != 0);
        self.team.leader.is_some() && self.commands.pending().any(is_relayed)
    }

    fn follow(&mut self, fabric: &mut Fabric, index: usize) -> bool {
        let link = self.team.from_leaders[index].clone();
        let code = link.0.borrow().commands.front().and_then(|message| match &message.command {
            Command::Code(chunk) => Some(chunk.after),
            _ => None,
        });
        if let Some(after) = code {
            let is_announced = self.team.newest >= Some(after);
            if is_announced {
                fabric.counters.count("fan-out: code came through a leader");
                let message = link.0.borrow_mut().commands.pop_front().expect("it was looked at");
                self.carry_out(fabric, message);
            }
            return is_announced;
        }
        let next = link.0.borrow().commands.front().and_then(|message| message.shared);
        match next {
            // Its predecessor may still be on its way from the controller.
            Some((number, _)) if self.team.newest < Some(number - 1) => return false,
            Some((number, _)) => {
                let message = link.0.borrow_mut().commands.pop_front().expect("it was looked at");
                if Some(number) > self.team.newest {
                    fabric.counters.count("fan-out: command came through a leader");
                    self.team.newest = Some(number);
                    self.team.owed.extend(launch_in(&message).map(|op| (op, link)));
                    self.carry_out(fabric, message);
                } else if let Some(op) = launch_in(&message) {
                    link.answer(op, None);
                }
            }
            None if link.0.borrow().is_closed => {
                self.team.from_leaders.remove(index);
                self.team.owed.retain(|_, to| !Rc::ptr_eq(&to.0, &link.0));
                self.reports.flush();
            }
            None => return false,
        }
        true
    }
}

impl World {
    /// Connects a leader to one member that it has no connection to, if that one answers.
    pub fn dial_member(&mut self, id: WorkerId) -> bool {
        let leader = self.slots[id.index()].as_ref().and_then(|p| p.team.leader.as_ref());
        let Some(Leader { lead, links, .. }) = leader else { return false };
        let mut missing = (1..).zip(&lead.members).filter(|(n, _)| !links.contains_key(n));
        let found = missing.find_map(|(position, address)| {
            let listens = |p: &&Process| p.port() == address.port() && p.health == Health::Running;
            Some((position, self.processes().find(listens)?.id.worker))
        });
        let Some((position, member)) = found else { return false };
        assert_eq!(member.index(), id.index() + position, "a leader was given a wrong address");
        let link = Link::default();
        self.slots[member.index()].as_mut().unwrap().team.from_leaders.push(link.clone());
        let process = self.slots[id.index()].as_mut().unwrap();
        let leader = process.team.leader.as_mut().unwrap();
        leader.links.insert(position, link);
        let report = leader.reaches();
        process.report(report);
        true
    }
}

impl Leader {
    fn relay(&mut self, message: &Message, relay_to: Members) {
        let mut silent = 0;
        for (member, link) in self.links.iter().filter(|(member, _)| relay_to >> **member & 1 == 1)
        {
            link.pass_on(message);
            silent |= 1 << member;
        }
        if let Some(op) = launch_in(message).filter(|_| silent != 0) {
            self.launches.insert(op, Progress { silent, done: 0, micros: 0 });
        }
    }

    fn reaches(&self) -> Report {
        let members = self.links.keys().map(|member| 1 << member).sum();
        Report::Reaches { term: self.lead.term, members }
    }

    fn heard(&mut self, member: usize, op: OpId, micros: Option<u32>) -> Option<Report> {
        let launch = self.launches.get_mut(&op)?;
        launch.silent &= !(1 << member);
        if let Some(micros) = micros {
            launch.done |= 1 << member;
            launch.micros = launch.micros.max(micros);
        }
        let Progress { silent: 0, done: members, micros } = *launch else { return None };
        self.launches.remove(&op);
        Some(Report::Gathered { op, members, micros })
    }
}

impl Link {
    fn pass_on(&self, message: &Message) {
        let link = &mut *self.0.borrow_mut();
        link.commands.extend((!link.is_closed).then(|| message.clone()));
    }

    fn answer(&self, op: OpId, micros: Option<u32>) {
        let link = &mut *self.0.borrow_mut();
        link.outcomes.extend((!link.is_closed).then_some((op, micros)));
    }

    /// Some of what is under way still arrives.
    fn close(&self, fabric: &mut Fabric) {
        let LinkState { commands, outcomes, is_closed } = &mut *self.0.borrow_mut();
        commands.truncate(fabric.rng.usize(..=commands.len()));
        outcomes.truncate(fabric.rng.usize(..=outcomes.len()));
        *is_closed = true;
    }
}

fn launch_in(message: &Message) -> Option<OpId> {
    if let Command::Launch(launch) = &message.command { Some(launch.op) } else { None }
}

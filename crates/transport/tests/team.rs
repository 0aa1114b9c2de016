//! A member carries out each shared command once and in order, and no answer is lost with its leader.

use std::sync::{Arc, Mutex};

use byway_protocol::*;
use byway_transport::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn pipe() -> (Outbox, Inbox) {
    let (near, far) = tokio::io::duplex(1 << 16);
    (Outbox::new(near), FrameReader::new(Box::new(far), u64::MAX))
}

async fn settle() {
    for _ in 0..20 {
        tokio::task::yield_now().await;
    }
}

/// A probe stands in for the launch with the same number.
fn shared(number: u64) -> Shared {
    let body = encode(&Command::Probe(number));
    Shared { number, relay_to: 0, launch: Some(OpId(number)), oldest: OpId(0), body }
}

/// A member that finishes each launch at once, with the far ends of its links.
struct Rig {
    team: Arc<Team>,
    handled: Arc<Mutex<Vec<u64>>>,
    uplink: Outbox,
    at_controller: Inbox,
    leader: (Outbox, Inbox),
}

fn handle_command(team: &Team, handled: &Mutex<Vec<u64>>, command: Command) {
    let Command::Probe(number) = command else { panic!("{command:?}") };
    handled.lock().unwrap().push(number);
    team.answer(OpId(number), &Report::Done { op: OpId(number), micros: 7 }, &[]);
}

impl Rig {
    fn new() -> Self {
        let ((uplink, at_controller), (down, commands), (answers, up)) = (pipe(), pipe(), pipe());
        let (team, handled) =
            (Arc::new(Team::new(uplink.clone(), None)), Arc::<Mutex<_>>::default());
        let (member, log) = (team.clone(), handled.clone());
        tokio::spawn(async move {
            let each = |c: Option<_>| c.into_iter().for_each(|c| handle_command(&member, &log, c));
            member.follow((commands, answers), each).await
        });
        Self { team, handled, uplink, at_controller, leader: (down, up) }
    }

    fn direct(&self, number: u64) {
        let command = Command::Shared(shared(number));
        self.team
            .take(command, |command| handle_command(&self.team, &self.handled, command))
            .unwrap();
    }
}

/// The frames that have come, without waiting for more.
async fn arrived<M: serde::de::DeserializeOwned>(inbox: &mut Inbox) -> Vec<M> {
    let mut all = Vec::new();
    loop {
        tokio::select! {
            biased;
            Ok(frame) = inbox.next() => all.push(frame.message),
            () = settle() => return all,
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn commands_come_once_and_in_order_whichever_link_is_ahead(
        is_relayed in prop::collection::vec(any::<bool>(), 12),
        turns in prop::collection::vec(any::<bool>(), 0..30),
    ) {
        block_on(async {
            let mut rig = Rig::new();
            let relayed: Vec<u64> = (2..=12).filter(|&n| is_relayed[n as usize - 1]).collect();
            let (mut direct, mut by_leader) = (1..=12, relayed.iter());
            for is_leaders_turn in turns.into_iter().chain([true; 12]).chain([false; 12]) {
                match is_leaders_turn {
                    true => by_leader.next().into_iter().for_each(|&n| rig.leader.0.send(&Relayed::Shared(shared(n)))),
                    false => direct.next().into_iter().for_each(|n| rig.direct(n)),
                }
                settle().await;
            }
            assert_eq!(*rig.handled.lock().unwrap(), (1..=12).collect::<Vec<_>>());
            let outcomes: Vec<(OpId, Option<u32>)> = arrived(&mut rig.leader.1).await;
            assert_eq!(outcomes.iter().map(|outcome| outcome.0.0).collect::<Vec<_>>(), relayed);
        });
    }
}

#[test]
fn answers_go_to_the_leader_and_reach_the_controller_at_once_when_that_is_gone() {
    block_on(async {
        let mut rig = Rig::new();
        let done = |reports: Vec<Report>| {
            let op = |report| if let Report::Done { op, .. } = report { op.0 } else { 0 };
            reports.into_iter().map(op).collect::<Vec<_>>()
        };
        rig.direct(1);
        assert_eq!(done(arrived(&mut rig.at_controller).await), [1]);
        (2..4).for_each(|number| rig.leader.0.send(&Relayed::Shared(shared(number))));
        let outcomes: Vec<(OpId, Option<u32>)> = arrived(&mut rig.leader.1).await;
        assert_eq!(outcomes, [(OpId(2), Some(7)), (OpId(3), Some(7))]);
        assert!(done(arrived(&mut rig.at_controller).await).is_empty());
        drop(rig.leader);
        assert_eq!(done(arrived(&mut rig.at_controller).await), [2, 3]);
    });
}

#[test]
fn a_heartbeat_brings_the_answers_that_the_controller_may_still_wait_for() {
    block_on(async {
        let mut rig = Rig::new();
        rig.direct(1);
        for (number, oldest) in [(2, 2), (3, 2), (4, 3)] {
            rig.leader.0.send(&Relayed::Shared(Shared { oldest: OpId(oldest), ..shared(number) }));
        }
        assert_eq!(arrived::<Report>(&mut rig.at_controller).await.len(), 1);
        rig.team.take(Command::Request(HEARTBEAT, WorkerRequest::Stats), drop).unwrap();
        rig.uplink.flush();
        let reports: Vec<Report> = arrived(&mut rig.at_controller).await;
        let [Report::Done { op: OpId(3), .. }, Report::Done { op: OpId(4), .. }] = reports[..]
        else {
            panic!("{reports:?}");
        };
    });
}

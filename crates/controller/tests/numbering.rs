//! Which slot a worker gets, by its machine and its GPUs.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use byway_controller::{Action, Config, Controller, Event, Incarnation, RequestId, Response};
use byway_protocol::{Machine, Registration, Result, WorkerId};

struct Cluster(Controller);

impl Cluster {
    fn of(workers: Vec<Registration>) -> Self {
        let long = Duration::from_secs(3600);
        let config = Config {
            workers: workers.len() as u32,
            slices: None,
            team_size: None,
            heartbeat_timeout: long,
            stall_warning: long,
            launch_deadline: None,
            client_timeout: long,
            limits: Default::default(),
            recovery: Default::default(),
            nonce: 0,
        };
        let mut cluster = Self(Controller::new(config, Instant::now()));
        workers.into_iter().for_each(|worker| _ = cluster.join(worker).unwrap());
        cluster
    }

    /// Gives no slot for a spare.
    fn join(&mut self, registration: Registration) -> Result<Option<u32>> {
        let (local_ip, registration) = (registration.ip, Box::new(registration));
        self.0.handle(Instant::now(), Event::Join { id: RequestId(1), registration, local_ip });
        let actions = Vec::from_iter(std::iter::from_fn(|| self.0.poll()));
        let response = actions.into_iter().find_map(|action| match action {
            Action::Respond(_, response) => Some(response),
            _ => None,
        });
        match response.transpose()? {
            None => Ok(None),
            Some(Response::Joined(joined)) => Ok(Some(joined.worker.0)),
            other => panic!("{other:?} answers no join"),
        }
    }

    fn lose(&mut self, worker: u32) {
        let lost = Incarnation { worker: WorkerId(worker), number: 1 };
        self.0.handle(Instant::now(), Event::Disconnected(lost, "it was killed".into()));
    }

    /// The host and the first GPU of each slot's worker.
    fn order(&self) -> String {
        let workers = self.0.slots().iter().flat_map(|slot| &slot.registration);
        let name = |w: &Registration| format!("{}:{}", w.host, w.machine.first_gpu.unwrap());
        Vec::from_iter(workers.map(name)).join(" ")
    }
}

fn worker(host: &str, first_gpu: u32) -> Registration {
    container(host, host, first_gpu)
}

fn container(host: &str, boot_id: &str, first_gpu: u32) -> Registration {
    let first_gpu = Some(first_gpu);
    Registration {
        slot: None,
        former_slot: None,
        is_spare: false,
        supervisor: None,
        devices: 2,
        host: host.into(),
        failure_domain: host.into(),
        pid: 1,
        ip: Ipv4Addr::LOCALHOST.into(),
        is_advertised: false,
        engine: "cuda".into(),
        machine: Machine { boot_id: boot_id.into(), first_gpu, ..Machine::default() },
    }
}

#[test]
fn workers_are_numbered_by_host_and_gpu_in_every_order_of_joining() {
    for permutation in 0..24 {
        let mut left = vec![worker("n2", 0), worker("n2", 2), worker("n10", 0), worker("n10", 2)];
        let picks = [permutation % 4, permutation / 4 % 3, permutation / 12, 0];
        let cluster = Cluster::of(picks.map(|pick| left.remove(pick)).into());
        assert_eq!(cluster.order(), "n2:0 n2:2 n10:0 n10:2");
    }
}

#[test]
fn the_containers_of_one_machine_stay_together() {
    let pods = [("d", "x"), ("c", "y"), ("b", "x"), ("a", "y")];
    let cluster = Cluster::of(pods.map(|(host, boot_id)| container(host, boot_id, 0)).into());
    assert_eq!(cluster.order(), "a:0 c:0 b:0 d:0");
}

#[test]
fn the_device_counts_move_with_their_workers() {
    let cluster = Cluster::of(vec![Registration { devices: 3, ..worker("b", 0) }, worker("a", 0)]);
    assert_eq!([0, 1].map(|slot| cluster.0.topology().devices(WorkerId(slot))), [0..2, 2..5]);
}

#[test]
fn workers_keep_the_slots_that_they_have_chosen_or_have_had() {
    let chosen = |host, slot| Registration { slot: Some(WorkerId(slot)), ..worker(host, 0) };
    assert_eq!(Cluster::of(vec![chosen("a", 1), chosen("b", 0)]).order(), "b:0 a:0");
    let former = |host, slot| Registration { former_slot: Some(WorkerId(slot)), ..worker(host, 0) };
    assert_eq!(Cluster::of(vec![former("a", 1), former("b", 0)]).order(), "b:0 a:0");
}

#[test]
fn a_replacement_gets_only_a_slot_with_its_gpus() {
    let mut cluster = Cluster::of(vec![worker("a", 0), worker("a", 2)]);
    (0..2).for_each(|worker| cluster.lose(worker));
    assert_eq!(cluster.join(worker("a", 2)), Ok(Some(1)));
    assert_eq!(cluster.join(worker("a", 2)), Ok(None), "it must wait as a spare");
    let error = cluster.join(worker("a", 4)).unwrap_err();
    assert!(
        error.message.contains("2 devices that begin at GPU 4: give it the --share"),
        "{error}"
    );
    assert_eq!(cluster.join(worker("b", 0)), Ok(Some(0)));
}

#[test]
fn the_only_worker_may_be_replaced_on_other_gpus() {
    let mut cluster = Cluster::of(vec![worker("a", 0)]);
    cluster.lose(0);
    assert_eq!(cluster.join(worker("a", 2)), Ok(Some(0)));
}

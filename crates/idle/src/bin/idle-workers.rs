//! `idle-workers HOST:PORT WORKERS DEVICES`: workers whose every launch and task succeeds at once.
//!
//! They join a real controller over its real link, and form teams as real workers do. On stdin,
//! `bytes` prints how many bytes of commands worker 0 has been sent, and `restart` breaks its link
//! and has it join again.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use byway_protocol::{
    Admission, Command, DeviceInfo, Registration, Report, Stats, WorkerId, WorkerRequest, encode,
};
use byway_transport::{Address, Incoming, Listener, Outbox, Role, Team, encode_frame};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

static RECEIVED: AtomicU64 = AtomicU64::new(0);

struct Worker {
    outbox: Outbox,
    team: Team,
    devices: u32,
}

async fn work(controller: &Address, slot: u32, devices: u32) -> byway_protocol::Result<Infallible> {
    let (mut inbox, outbox) = byway_transport::connect(controller, Role::Worker, None).await?;
    outbox.send(&Registration {
        slot: Some(WorkerId(slot)),
        former_slot: None,
        is_spare: false,
        supervisor: None,
        devices,
        host: format!("idle-{slot}"),
        failure_domain: format!("idle-{slot}"),
        pid: std::process::id(),
        ip: Ipv4Addr::LOCALHOST.into(),
        is_advertised: true,
        engine: "idle".into(),
        machine: Default::default(),
    });
    let admission = inbox.next::<byway_protocol::Result<Admission>>().await?.message?;
    let Admission::Welcome(welcome) = admission else { panic!("slot {slot} is taken") };
    let listener =
        Listener::open(&SocketAddr::new(welcome.ip, 0).into(), None, welcome.silence_timeout)
            .await?;
    outbox.send(&Report::Listening(listener.address().port()));
    let info = DeviceInfo { platform: "cpu".into(), kind: "cpu".into(), ..DeviceInfo::default() };
    outbox.send(&Report::Ready(Ok(info)));
    let worker = Arc::new(Worker { team: Team::new(outbox.clone(), None), outbox, devices });
    let host = worker.clone();
    // Dropping the set closes the listener.
    let _listener =
        JoinSet::from_iter([listener.serve(move |incoming| host.clone().follow(incoming))]);
    loop {
        let command = inbox.next().await?.message;
        if slot == 0 {
            let mut frame = Vec::new();
            encode_frame(&command, 0, &mut frame);
            RECEIVED.fetch_add(frame.len() as u64, Relaxed);
        }
        worker.team.take(command, |command| worker.handle_command(command))?;
    }
}

impl Worker {
    async fn follow(self: Arc<Self>, incoming: Incoming) {
        let Incoming::Link(handshake) = incoming else { return };
        let Ok(stream) = handshake.admit().await else { return };
        let handle_command =
            |command: Option<_>| command.into_iter().for_each(|one| self.handle_command(one));
        self.team.follow(stream.into_link(), handle_command).await;
    }

    fn handle_command(&self, command: Command) {
        let done = |op| self.team.answer(op, &Report::Done { op, micros: 0 }, &[]);
        match command {
            Command::Launch(launch) => done(launch.op),
            Command::Task(task) => done(task.op),
            Command::Probe(number) => self.outbox.send(&Report::Alive(number)),
            Command::Request(number, query) => {
                self.outbox.send(&Report::Response(number, Ok(reply(query, self.devices))))
            }
            _ => {}
        }
    }
}

fn reply(query: WorkerRequest, devices: u32) -> Bytes {
    match query {
        WorkerRequest::Stats => {
            encode(&Stats { device_bytes: vec![0; devices as usize], ..Stats::default() })
        }
        WorkerRequest::Compile(source) => {
            encode(&byway_idle::describe(&source.module, source.devices.len()))
        }
        // The client package asks for a worker's environment.
        _ => "{}".into(),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, controller, workers, devices] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: idle-workers HOST:PORT WORKERS DEVICES");
    };
    let (controller, devices): (Address, u32) = (controller.parse()?, devices.parse()?);
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let start = |slot| {
        let controller = controller.clone();
        // It is refused until the controller has seen its predecessor's link close.
        tokio::spawn(async move {
            loop {
                let Err(error) = work(&controller, slot, devices).await;
                eprintln!("worker {slot}: {error}");
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        })
    };
    let mut tasks: Vec<_> = (0..workers.parse()?).map(start).collect();
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match line.as_str() {
            "bytes" => println!("{}", RECEIVED.load(Relaxed)),
            "restart" => {
                let first = tasks.first_mut().context("there are no workers")?;
                first.abort();
                *first = start(0);
            }
            _ => bail!("{line:?} is no command"),
        }
    }
    Ok(())
}

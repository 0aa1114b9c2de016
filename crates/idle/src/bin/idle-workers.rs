//! `idle-workers HOST:PORT WORKERS DEVICES`: workers whose every launch and task succeeds at once.
//!
//! They join a real controller over its real link. On stdin, `bytes` prints how many bytes of
//! commands worker 0 has been sent, and `restart` breaks its link and has it join again.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use byway_link::{
    Address, Command, DeviceInfo, Query, Registration, Report, Role, Stats, Welcome, WorkerId,
    encode, encode_frame,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader};

static RECEIVED: AtomicU64 = AtomicU64::new(0);

async fn work(controller: &Address, slot: u32, devices: u32) -> byway_link::Result<Infallible> {
    let (mut inbox, outbox) = byway_link::connect(controller, Role::Worker, None).await?;
    outbox.send(&Registration {
        slot: Some(WorkerId(slot)),
        former_slot: None,
        devices,
        host: format!("idle-{slot}"),
        pid: std::process::id(),
        ip: Ipv4Addr::LOCALHOST.into(),
        is_advertised: true,
        engine: "idle".into(),
    });
    inbox.next::<byway_link::Result<Welcome>>().await?.message?;
    // The port for its peers, which never come.
    outbox.send(&0u16);
    let info = DeviceInfo { platform: "cpu".into(), kind: "cpu".into(), ..DeviceInfo::default() };
    outbox.send(&Report::Ready(Ok(info)));
    loop {
        let command = inbox.next().await?.message;
        if slot == 0 {
            let mut frame = Vec::new();
            encode_frame(&command, 0, &mut frame);
            RECEIVED.fetch_add(frame.len() as u64, Relaxed);
        }
        outbox.send(&match command {
            Command::Launch(launch) => Report::Done { op: launch.op, micros: 0 },
            Command::Task(task) => Report::Done { op: task.op, micros: 0 },
            Command::Probe(number) => Report::Alive(number),
            Command::Query(number, query) => Report::Reply(number, Ok(reply(query, devices))),
            _ => continue,
        });
    }
}

fn reply(query: Query, devices: u32) -> Bytes {
    match query {
        Query::Stats => {
            encode(&Stats { device_bytes: vec![0; devices as usize], ..Stats::default() })
        }
        Query::Compile(source) => {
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

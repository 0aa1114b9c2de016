//! `idle-workers HOST:PORT WORKERS DEVICES`: workers whose every launch and task succeeds at once.
//!
//! They join a real controller over its real link, and form teams as real workers do. They hold no
//! values, and report the hashes that workers with equal replicas would. On stdin, `counts` prints
//! the bytes that all have read from the controller and the snapshots that worker 0 has taken.
//! `restart` breaks that worker's link, has it join again, and prints a line.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use byway_protocol::{
    AdminRequest, Admission, CodeChunk, Command, DeviceInfo, KeepReply, KeptId, OpId, Output,
    ProgramId, Registration, Report, SnapshotWork, Stats, Work, WorkerId, WorkerRequest, digest,
    encode,
};
use byway_transport::{
    Address, AdminClient, Frame, FrameReader, Incoming, Listener, Outbox, Role, Stream, Team, dial,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt::RcvBuf};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, ReadBuf};
use tokio::net::tcp::OwnedReadHalf;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;

/// The size of a replicated `f32[4]`, which a worker keeps once for all its devices.
const SHARE_BYTES: u64 = 16;

/// The receive buffer of a link from a leader. All share one kernel, which stalls connections when
/// their buffers together pass its limit.
const RECEIVE_BYTES: usize = 128 << 10;

static RECEIVED: AtomicU64 = AtomicU64::new(0);
static SNAPSHOTS: AtomicU64 = AtomicU64::new(0);

/// Adds what it reads to [`RECEIVED`].
struct Counted(OwnedReadHalf);

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.0).poll_read(context, buffer);
        RECEIVED.fetch_add((buffer.filled().len() - before) as u64, Relaxed);
        outcome
    }
}

struct Worker {
    slot: u32,
    outbox: Outbox,
    team: Team,
    devices: u32,
    announced: Mutex<FxHashMap<ProgramId, Announced>>,
}

/// A program whose code is on its way. The bytes are counted and dropped.
#[derive(Default)]
struct Announced {
    received: u64,
    launches: Vec<OpId>,
}

async fn work(controller: &Address, slot: u32, devices: u32) -> byway_protocol::Result<Infallible> {
    let Stream::Plain(socket) = dial(controller, Role::Worker, None).await? else {
        unreachable!("there is no TLS without credentials");
    };
    let (reader, writer) = socket.into_split();
    let (mut inbox, outbox) = (FrameReader::new(Counted(reader), u64::MAX), Outbox::new(writer));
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
    let (team, announced) = (Team::new(outbox.clone(), None), Mutex::default());
    let worker = Arc::new(Worker { slot, team, outbox, devices, announced });
    let host = worker.clone();
    // Dropping the set closes the listener.
    let _listener =
        JoinSet::from_iter([listener.serve(move |incoming| host.clone().follow(incoming))]);
    loop {
        let Frame { message: mut command, payload } = inbox.next().await?;
        if let Command::Code(chunk) = &mut command {
            chunk.bytes = payload;
        }
        worker.team.take(command, |command| worker.handle_command(command))?;
    }
}

impl Worker {
    async fn follow(self: Arc<Self>, incoming: Incoming) {
        let Incoming::Link(handshake) = incoming else { return };
        let Ok(stream) = handshake.admit().await else { return };
        let _ = setsockopt(stream.socket(), RcvBuf, &RECEIVE_BYTES);
        let handle_command =
            |command: Option<_>| command.into_iter().for_each(|one| self.handle_command(one));
        self.team.follow(stream.into_link(), handle_command).await;
    }

    fn handle_command(&self, command: Command) {
        let done = |op, reply: &[u8]| self.team.answer(op, &Report::Done { op, micros: 0 }, reply);
        match command {
            Command::Launch(launch) => match self.announced.lock().get_mut(&launch.program) {
                Some(announced) => announced.launches.push(launch.op),
                None => done(launch.op, &[]),
            },
            Command::Announce(id, _) => {
                drop(self.announced.lock().insert(id, Announced::default()))
            }
            Command::Code(chunk) => self.add_code(&chunk).into_iter().for_each(|op| done(op, &[])),
            Command::Task(task) => match task.work {
                Work::Snapshot(SnapshotWork::Keep(first)) => {
                    SNAPSHOTS.fetch_add((self.slot == 0).into(), Relaxed);
                    done(task.op, &kept(first, task.inputs.len()))
                }
                _ => done(task.op, &[]),
            },
            Command::Progress(_) => self.outbox.send(&Report::Progress(Vec::new())),
            Command::LaunchTimes => self.outbox.send(&Report::LaunchTimes(Vec::new())),
            Command::Probe(number) => self.outbox.send(&Report::Alive(number)),
            Command::Request(number, query) => {
                self.outbox.send(&Report::Response(number, Ok(reply(query, self.devices))))
            }
            _ => {}
        }
    }

    /// Gives the launches that have waited for this chunk.
    fn add_code(&self, chunk: &CodeChunk) -> Vec<OpId> {
        let mut announced = self.announced.lock();
        match announced.get_mut(&chunk.program).filter(|it| it.received == chunk.offset) {
            Some(_) if chunk.is_last => {
                self.outbox.send(&Report::HasCode(chunk.program));
                return announced.remove(&chunk.program).unwrap_or_default().launches;
            }
            Some(program) => program.received += chunk.bytes.len() as u64,
            None => {}
        }
        Vec::new()
    }
}

/// Each buffer has a value of its own, and keeping it takes no time.
fn kept(first: KeptId, buffers: usize) -> Bytes {
    let share = |n| Some((digest(&first.nth(n).0.to_le_bytes()), SHARE_BYTES));
    encode(&KeepReply { shares: (0..buffers).map(share).collect(), cost: Duration::ZERO })
}

/// Says that worker 0 has ended, as its log forwarder would. If nobody does, the controller waits a
/// while for the cause of a closed connection.
async fn report_end(controller: &Address) -> byway_protocol::Result<()> {
    let (worker, pid) = (WorkerId(0), std::process::id());
    let output = Output { worker, pid, lines: Vec::new(), has_ended: true };
    AdminClient::connect(controller, None).await?.call(&AdminRequest::WriteLogs(output)).await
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

fn start_thread() -> Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(handle)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, controller, workers, devices] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: idle-workers HOST:PORT WORKERS DEVICES");
    };
    let (controller, devices): (Address, u32) = (controller.parse()?, devices.parse()?);
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let workers: u32 = workers.parse()?;
    let cores = std::thread::available_parallelism()?.get();
    let threads = (0..cores).map(|_| start_thread()).collect::<Result<Vec<_>>>()?;
    let start = |slot| {
        let controller = controller.clone();
        threads[slot as usize * cores / workers as usize].spawn(async move {
            // The controller sends some away when very many connect at once.
            loop {
                let Err(error) = work(&controller, slot, devices).await;
                eprintln!("worker {slot}: {error}");
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        })
    };
    let mut tasks: Vec<_> = (0..workers).map(start).collect();
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match line.as_str() {
            "counts" => println!("{} {}", RECEIVED.load(Relaxed), SNAPSHOTS.load(Relaxed)),
            "restart" => {
                let first = tasks.first_mut().context("there are no workers")?;
                first.abort();
                report_end(&controller).await?;
                *first = start(0);
                println!("restarted");
            }
            _ => bail!("{line:?} is no command"),
        }
    }
    Ok(())
}

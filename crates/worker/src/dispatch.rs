//! A worker that has joined: takes each command to the part that carries it out.

use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{
    Code, Command, Counters, DeviceInfo, Epoch, Error, Launch, Program, ProgramId, Report, Result,
    Stats, Welcome, WorkerRequest, encode,
};
use byway_transport::{Incoming, Role};

use crate::buffers::budget::MemoryBudget;
use crate::buffers::host_copies::HostCopies;
use crate::buffers::imports::Imports;
use crate::buffers::shares::Shares;
use crate::buffers::table::Table;
use crate::engine::epochs::Epochs;
use crate::launch::code::Arrival;
use crate::launch::{Job, Launcher};
use crate::peers::Peers;
use crate::reporter::Reporter;
use crate::tasks::Tasks;
use crate::tasks::host_io::Offers;
use crate::{Feature, Features, Options, Platform, Rendezvous, Setup, Uplink, blocking};

pub struct Worker {
    pub uplink: Uplink,
    pub launcher: Arc<Launcher>,
    pub peers: Arc<Peers>,
    pub tasks: Tasks,
    pub offers: Offers,
    pub host_copies: HostCopies,
    pub imports: Imports,
    features: Features,
}

impl Worker {
    pub async fn start(
        Welcome { worker, topology, epoch, ip, first_gpu, predecessor, .. }: Welcome,
        options: &Options,
        uplink: Uplink,
        platform: Arc<dyn Platform>,
        features: Features,
    ) -> Result<(Arc<Self>, DeviceInfo)> {
        let devices = topology.devices(worker);
        let setup = Setup { worker, topology, ip, store: String::new(), uplink: uplink.clone() };
        let open_store = || Rendezvous::open(Epoch(u64::MAX), setup.clone(), platform.clone());
        features.values().try_for_each(|feature| feature.start(&setup, &open_store))?;
        if let Some(pid) = predecessor {
            crate::join::outlast(pid).await;
        }
        let (epochs, info) = blocking(move || {
            let other = first_gpu.filter(|_| first_gpu != platform.first_gpu());
            other.map_or(Ok(()), |first| platform.move_to_gpu(first))?;
            let epochs = Epochs::start(platform, setup, epoch)?;
            let info = epochs.engine().info()?;
            Ok((epochs, info))
        })
        .await?;
        for feature in features.values() {
            feature.clone().prepare().await?;
        }
        let shares = Shares::new(options.snapshot_memory, uplink.outbox().clone());
        let own_memory = epochs.engine().own_memory();
        let table = Table::new(MemoryBudget::new(devices, options.memory, own_memory, shares));
        let node = Self {
            host_copies: HostCopies::new(epochs.platform.clone()),
            imports: Imports::new(epochs.platform.clone()),
            launcher: Launcher::start(epochs, table, uplink.clone()),
            peers: Arc::new(Peers::new(uplink.clone(), options.credentials.clone())),
            tasks: Tasks::default(),
            offers: Offers::default(),
            uplink,
            features,
        };
        Ok((Arc::new(node), info))
    }

    pub fn feature(&self, name: &str) -> Result<Arc<dyn Feature>> {
        let lacking =
            || Error::new(Code::Unimplemented, format!("the worker has no feature {name:?}"));
        self.features.get(name).cloned().ok_or_else(lacking)
    }

    /// Serves a connection from another worker.
    pub async fn greet(self: Arc<Self>, incoming: Incoming) {
        let Incoming::Link(handshake) = incoming else { return };
        let role = handshake.role;
        if !matches!(role, Role::Peer | Role::Leader) {
            let why = format!("that is worker {}, not the controller", self.uplink.worker());
            return handshake.refuse(&Error::invalid(why)).await;
        }
        let Ok(stream) = handshake.admit().await else { return };
        if role == Role::Peer {
            return self.peers.serve(stream.into_link()).await;
        }
        let handle_command = |command| match command {
            Some(command) => self.handle_command(command),
            None => self.launcher.flush(),
        };
        self.uplink.team().follow(stream.into_link(), handle_command).await;
    }

    /// Carries out a command without waiting.
    pub fn handle_command(self: &Arc<Self>, command: Command) {
        let (launcher, outbox) = (&self.launcher, self.uplink.outbox());
        match command {
            Command::Launch(launch) => self.launch(launch),
            Command::Task(task) => {
                let op = task.op;
                self.start_task(*task);
                self.uplink.cancellation(op).inspect(|error| _ = self.tasks.cancel(op, error));
            }
            Command::Free(ids) => {
                launcher.table.free(&ids);
                launcher.collect_garbage();
            }
            Command::Trim(id, devices) => {
                launcher.table.trim(id, &devices);
                launcher.collect_garbage();
            }
            Command::Forget(ids) => {
                launcher.table.budget.shares.forget(&ids);
                launcher.collect_garbage();
            }
            Command::Load(id, program) => {
                self.add_program(id, program.clone(), Arrival::complete(program))
            }
            Command::Announce(id, program) => self.add_program(id, program, Arrival::default()),
            Command::Code(chunk) => {
                if launcher.programs.find(chunk.program).is_some_and(|it| it.code.add(&chunk)) {
                    outbox.send(&Report::HasCode(chunk.program));
                }
            }
            Command::Unload(id) => {
                launcher.programs.remove(id);
                launcher.collect_garbage();
            }
            Command::Cancel(op, error) => {
                if !self.tasks.cancel(op, &error) {
                    launcher.cancel(op, &error);
                }
            }
            Command::Resume { through, epoch } => launcher.resume(through, epoch),
            Command::Probe(number) => outbox.send_urgent(&Report::Alive(number)),
            Command::Progress(launch) => {
                let mut all = self.tasks.progress();
                all.extend(launch.map(|(op, position)| launcher.progress(op, position)));
                outbox.send_urgent(&Report::Progress(all));
            }
            Command::LaunchTimes => {
                outbox.send(&Report::LaunchTimes(launcher.programs.take_times()))
            }
            Command::PeerLost(worker) => self.peers.forget(worker),
            Command::EndSession(session) => {
                self.tasks.end_session(session);
                launcher.table.budget.shares.end_session(session);
                self.features.values().for_each(|feature| feature.clone().end_session(session));
            }
            Command::Pull(op) => self.offers.pull(op, outbox),
            Command::Decline(op) => {
                self.offers.decline(op);
                launcher.collect_garbage();
            }
            Command::Request(number, query) => {
                let node = self.clone();
                tokio::spawn(async move {
                    let reply = node.reply(query).await;
                    node.uplink.respond(number, reply);
                });
            }
            Command::Response(..)
            | Command::Chunk { .. }
            | Command::Leave
            | Command::Lead(_)
            | Command::Shared(_) => {
                tracing::error!("a bug in byway: {command:?} was not taken by the link's reader");
            }
        }
    }

    fn add_program(&self, id: ProgramId, program: Arc<Program>, code: Arrival) {
        let Launcher { table, programs, .. } = &*self.launcher;
        let devices = table.local(&program.source.devices);
        programs.add(id, program, code, devices, &table.budget);
    }

    fn launch(&self, Launch { op, position, program, epoch, args, first_output, free }: Launch) {
        let table = &self.launcher.table;
        let args: Result<Vec<_>> = args.iter().map(|arg| table.input(arg)).collect();
        table.free(&free);
        let Some(program) = self.launcher.programs.find(program) else {
            let unknown = Error::new(Code::FailedPrecondition, "its program was not loaded");
            let failed = Report::Failed(op, self.uplink.blame("a launch", unknown));
            return self.uplink.team().answer(op, &failed, &[]);
        };
        byway_spans::enter(op.0, byway_spans::Track::Queue, &program.program.signature.name);
        let results = program.results.iter().enumerate().map(|(n, port)| {
            Arc::downgrade(&table.create(
                first_output.nth(n),
                program.devices.clone(),
                port.clone(),
            ))
        });
        let reporter = Reporter::new(op, results.collect(), self.uplink.clone());
        self.uplink.cancellation(op).into_iter().for_each(|error| reporter.fail(error));
        // A failed launch is queued all the same: if it is collective, the worker must pause there.
        let args = args.unwrap_or_else(|error| {
            reporter.fail(self.uplink.blame(&program.program.signature.name, error));
            Vec::new()
        });
        self.launcher.push(Job { reporter, position, epoch, program, args });
    }

    async fn reply(&self, query: WorkerRequest) -> Result<Bytes> {
        let launcher = self.launcher.clone();
        match query {
            WorkerRequest::Stats => {
                byway_transport::release_unused_buffers();
                let mut counters = Counters {
                    duplicated_bytes: launcher.table.budget.duplicated(),
                    ..Counters::default()
                };
                self.features.values().for_each(|feature| feature.count(&mut counters));
                Ok(encode(&Stats {
                    device_bytes: launcher.table.budget.by_device(),
                    peak_device_bytes: launcher.table.budget.peaks(),
                    snapshot_bytes: launcher.table.budget.shares.bytes(),
                    bytes_limit: launcher.table.budget.limit,
                    abandoned: launcher.abandoned(),
                    counters,
                }))
            }
            WorkerRequest::Compile(source) => {
                blocking(move || {
                    Ok(encode(&launcher.programs.compile(launcher.epochs.engine(), &source)?))
                })
                .await
            }
            WorkerRequest::Inspect(program) => {
                blocking(move || {
                    let engine = launcher.epochs.engine();
                    Ok(encode(&engine.inspect(&launcher.programs.load_anew(&engine, &program)?)?))
                })
                .await
            }
            WorkerRequest::CheckSnapshotFolder(location) => {
                crate::tasks::snapshot_files::check(location).await.map(|()| Bytes::new())
            }
            WorkerRequest::Borrow(lease) => self.tasks.borrow(*lease).map(|()| Bytes::new()),
            WorkerRequest::Feature(name, body) => self.feature(&name)?.query(body).await,
        }
    }
}

//! A worker that has joined: takes each command to the part that carries it out.

use std::sync::Arc;

use bytes::Bytes;
use byway_link::{
    Arrival, Code, Command, Credentials, DeviceInfo, Epoch, Error, Launch, Query, Report, Result,
    Role, Stats, Welcome, encode,
};

use crate::epochs::Epochs;
use crate::host_copies::HostCopies;
use crate::host_io::Offers;
use crate::launch::{Job, Launcher};
use crate::meter::Meter;
use crate::peers::Peers;
use crate::table::Table;
use crate::tasks::Tasks;
use crate::ticket::Ticket;
use crate::{Feature, Features, Platform, Setup, Store, Uplink, blocking};

pub struct Node {
    pub uplink: Uplink,
    pub launcher: Arc<Launcher>,
    pub peers: Arc<Peers>,
    pub tasks: Tasks,
    pub offers: Offers,
    pub host_copies: HostCopies,
    features: Features,
}

impl Node {
    pub async fn start(
        Welcome { worker, topology, epoch, ip, .. }: Welcome,
        memory: u64,
        credentials: Option<Credentials>,
        uplink: Uplink,
        platform: Arc<dyn Platform>,
        features: Features,
    ) -> Result<(Arc<Self>, DeviceInfo)> {
        let devices = topology.devices(worker);
        let setup = Setup { worker, topology, ip, store: String::new(), uplink: uplink.clone() };
        let open_store = || Store::open(Epoch(u64::MAX), setup.clone(), platform.clone());
        features.values().try_for_each(|feature| feature.start(&setup, &open_store))?;
        let (epochs, info) = blocking(move || {
            let epochs = Epochs::start(platform, setup, epoch)?;
            let info = epochs.engine().info()?;
            Ok((epochs, info))
        })
        .await?;
        for feature in features.values() {
            feature.clone().prepare().await?;
        }
        let table = Table::new(Meter::new(devices, memory, epochs.engine().own_memory()));
        let node = Self {
            host_copies: HostCopies::new(epochs.platform.clone()),
            launcher: Launcher::start(epochs, table, uplink.clone()),
            peers: Arc::new(Peers::new(uplink.clone(), credentials)),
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
    pub async fn greet(self: Arc<Self>, arrival: Arrival) {
        let Arrival::Link(knock) = arrival else { return };
        let role = knock.role;
        if !matches!(role, Role::Peer | Role::Leader) {
            let why = format!("that is worker {}, not the controller", self.uplink.worker());
            return knock.refuse(&Error::invalid(why)).await;
        }
        let Ok(stream) = knock.admit().await else { return };
        if role == Role::Peer {
            return self.peers.serve(stream.into_link()).await;
        }
        let obey = |command| match command {
            Some(command) => self.obey(command),
            None => self.launcher.flush(),
        };
        self.uplink.team().follow(stream.into_link(), obey).await;
    }

    /// Carries out a command without waiting.
    pub fn obey(self: &Arc<Self>, command: Command) {
        let (launcher, outbox) = (&self.launcher, self.uplink.outbox());
        match command {
            Command::Launch(launch) => self.launch(launch),
            Command::Task(task) => self.start_task(*task),
            Command::Free(ids) => {
                launcher.table.free(&ids);
                launcher.tidy();
            }
            Command::Trim(id, devices) => {
                launcher.table.trim(id, &devices);
                launcher.tidy();
            }
            Command::Load(id, program) => {
                let devices = launcher.table.local(&program.source.devices);
                launcher.programs.add(id, program, devices, &launcher.table.meter);
            }
            Command::Unload(id) => {
                launcher.programs.remove(id);
                launcher.tidy();
            }
            Command::Cancel(op, error) => {
                if !self.tasks.cancel(op, &error) {
                    launcher.cancel(op, &error);
                }
            }
            Command::Resume { through, epoch } => launcher.resume(through, epoch),
            Command::Probe(number) => outbox.send(&Report::Alive(number)),
            Command::PeerLost(worker) => self.peers.forget(worker),
            Command::EndSession(session) => {
                self.tasks.end_session(session);
                self.features.values().for_each(|feature| feature.clone().end_session(session));
            }
            Command::Pull(op) => self.offers.pull(op, outbox),
            Command::Decline(op) => {
                self.offers.decline(op);
                launcher.tidy();
            }
            Command::Query(number, query) => {
                let node = self.clone();
                tokio::spawn(async move {
                    let reply = node.reply(query).await;
                    node.uplink.outbox().send(&Report::Reply(number, reply));
                });
            }
            Command::Answer(..) | Command::Chunk { .. } | Command::Lead(_) | Command::Shared(_) => {
                tracing::error!("a bug in byway: {command:?} was not taken by the link's reader");
            }
        }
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
        let ticket = Ticket::new(op, results.collect(), self.uplink.clone());
        // A failed launch is queued all the same: if it is collective, the worker must pause there.
        let args = args.unwrap_or_else(|error| {
            ticket.fail(self.uplink.blame(&program.program.signature.name, error));
            Vec::new()
        });
        self.launcher.push(Job { ticket, position, epoch, program, args });
    }

    async fn reply(&self, query: Query) -> Result<Bytes> {
        let launcher = self.launcher.clone();
        match query {
            Query::Stats => {
                byway_link::release_unused_buffers();
                Ok(encode(&Stats {
                    device_bytes: launcher.table.meter.by_device(),
                    bytes_limit: launcher.table.meter.limit,
                    abandoned: launcher.abandoned(),
                    counters: self
                        .features
                        .values()
                        .flat_map(|feature| feature.counters())
                        .chain([(
                            "duplicated_bytes".into(),
                            launcher.table.meter.duplicated() as f64,
                        )])
                        .collect(),
                }))
            }
            Query::Compile(source) => {
                blocking(move || {
                    Ok(encode(&launcher.programs.compile(launcher.epochs.engine(), &source)?))
                })
                .await
            }
            Query::Inspect(program) => {
                blocking(move || {
                    let engine = launcher.epochs.engine();
                    Ok(encode(&engine.inspect(&launcher.programs.load_anew(&engine, &program)?)?))
                })
                .await
            }
            Query::Borrow(loan) => self.tasks.borrow(*loan).map(|()| Bytes::new()),
            Query::Feature(name, body) => self.feature(&name)?.query(body).await,
        }
    }
}

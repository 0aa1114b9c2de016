//! A running controller, as the process that hosts it sees it.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use byway_controller::{Event, MembershipChange, Process};
use byway_protocol::{Result, WorkerId};
use byway_transport::{Address, Credentials, Incoming, Listener, Protocol, Role, Unauthenticated};
use tokio::sync::{broadcast, mpsc};

use crate::client::{self, Accepted};
use crate::compile::Compiler;
use crate::driver::Driver;
use crate::logs::LogFolder;
use crate::observe::{Observer, Tracer, web};
use crate::options::Options;
use crate::plugins::Plugins;
use crate::{admin, refusal, snapshots, workers};

/// A running controller. It serves until its runtime ends.
#[derive(Clone)]
pub struct Server {
    driver: Driver,
    routes: Arc<Routes>,
    address: SocketAddr,
}

/// Where each kind of connection goes.
struct Routes {
    observer: Observer,
    grpc: mpsc::UnboundedSender<Accepted>,
}

impl Server {
    /// Starts listening on the current runtime.
    pub async fn start(options: Options) -> Result<Self> {
        let listener = listen(&options.listen, &options).await?;
        let (address, driver) = (listener.address(), Driver::start(options));
        let (compiler, tracer) = (Compiler::new(driver.clone()), Tracer::new(driver.clone()));
        let plugins = Plugins::new(driver.clone(), tracer.clone());
        let (grpc, connections) = mpsc::unbounded_channel();
        let service =
            client::Service { driver: driver.clone(), compiler: compiler.clone(), plugins };
        tokio::spawn(service.serve(connections));
        let observer = Observer { driver: driver.clone(), compiler, tracer };
        let server = Self { driver, routes: Arc::new(Routes { observer, grpc }), address };
        server.accept(listener);
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Gives an address at which other hosts can reach it. One that is on loopback stays there for
    /// its own user, and takes a second port for those who have its credentials.
    pub async fn open_to_other_hosts(&self) -> Result<SocketAddr> {
        if !self.address.ip().is_loopback() {
            return Ok(self.address);
        }
        let anywhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into();
        let listener = listen(&anywhere, self.driver.options()).await?;
        let address = listener.address();
        self.accept(listener);
        Ok(address)
    }

    /// The credentials that a worker on this machine needs in order to join.
    pub fn local_credentials(&self) -> Option<&Credentials> {
        self.driver.options().credentials.as_ref().filter(|_| !self.address.ip().is_loopback())
    }

    /// The slots that have no worker.
    pub fn missing(&self) -> Vec<WorkerId> {
        self.first_missing(usize::MAX).0
    }

    /// The first of those, and how many there are in all.
    pub fn first_missing(&self, most: usize) -> (Vec<WorkerId>, usize) {
        self.driver.read(|core| {
            let free = || core.controller().free_slots();
            (free().take(most).collect(), free().len())
        })
    }

    /// How many JAX clients are connected.
    pub fn clients(&self) -> usize {
        self.driver.read(|core| core.sessions.len())
    }

    /// Waits until every worker has been up once, from when on clients are served.
    pub async fn formed(&self) {
        self.driver.cluster().await;
    }

    /// The changes in who the workers are, from now on.
    pub fn events(&self) -> broadcast::Receiver<MembershipChange> {
        self.driver.read(|core| core.membership.subscribe())
    }

    /// Notes that the workers are about to be ended, so that their loss is no news.
    pub fn stop(&self) {
        self.driver.update(|core| core.membership.expect_losses());
    }

    /// Tells the scripts that the whole job is about to be ended.
    pub fn preempt(&self) {
        self.driver.handle(Event::Preempted);
    }

    /// Whether the whole job is about to be ended.
    pub fn is_preempted(&self) -> bool {
        self.driver.read(|core| core.controller().is_preempted())
    }

    /// Declares a worker lost, if this process still is that worker. `cause` is shown to users.
    pub fn process_ended(&self, worker: WorkerId, pid: u32, cause: &str) {
        self.driver.handle(Event::ProcessEnded { worker, pid, cause: cause.into() });
    }

    /// Lets the sessions know that they need not wait for a worker in this slot.
    pub fn no_replacement(&self, worker: WorkerId) {
        self.driver.handle(Event::NoReplacement(worker));
    }

    /// Has snapshots stored in this folder or bucket when the workers are about to leave.
    pub async fn store_snapshots_in(&self, base: String) -> Result<()> {
        snapshots::open(&self.driver, base).await
    }

    /// Removes all that has been stored there.
    pub async fn remove_snapshots(&self) {
        snapshots::close(&self.driver).await;
    }

    /// Says that no successor will come for a worker that has notice.
    pub fn no_successor(&self, of: Process) {
        self.driver.handle(Event::NoSuccessor(of));
    }

    /// The slot that a process of this supervisor has, or had last.
    pub fn slot_of(&self, supervisor: u32, pid: u32) -> Option<WorkerId> {
        self.driver.read(|core| {
            let mut slots = (0..).map(WorkerId).zip(core.controller().slots());
            slots.find_map(|(worker, slot)| {
                let own = slot.registration.as_ref()?;
                (own.supervisor == Some(supervisor) && own.pid == pid).then_some(worker)
            })
        })
    }

    /// Keeps what the workers print in this folder.
    pub fn keep_logs(&self, folder: LogFolder) {
        self.driver.update(|core| core.logs.keep_in(folder));
    }

    /// Copies what the workers print to stderr. If the clients share that, each gets its own lines
    /// in its place.
    pub fn echo_logs(&self, is_private: bool) {
        self.driver.update(|core| core.logs.echo(is_private));
    }

    /// Takes a line that a worker's process has printed.
    pub fn log(&self, worker: WorkerId, pid: u32, text: &str) {
        self.driver.update(|core| core.log(worker, pid, None, text));
    }

    /// `cause`, followed by the last lines of a worker's process.
    pub fn with_last_lines(&self, worker: WorkerId, pid: u32, cause: &str) -> String {
        self.driver
            .read(|core| core.controller().slots()[worker.index()].with_last_lines(pid, cause))
    }

    /// Waits, but not for long, until all lines so far are in the files and on stderr.
    pub async fn flush_logs(&self) {
        self.driver.read(|core| core.logs.flush()).await;
    }

    fn accept(&self, listener: Listener) {
        let routes = self.routes.clone();
        tokio::spawn(listener.serve(move |incoming| routes.clone().route(incoming)));
    }
}

async fn listen(address: &Address, options: &Options) -> Result<Listener> {
    Listener::open(address, options.credentials.clone(), options.cluster.silence_timeout()).await
}

impl Routes {
    async fn route(self: Arc<Self>, incoming: Incoming) {
        let (role, stream) = match incoming {
            Incoming::Unauthenticated(Unauthenticated { protocol, stream, why }) => {
                return match protocol {
                    Protocol::Http => web::serve(&self.observer, stream, Err(why)).await,
                    Protocol::Grpc => refusal::refuse(protocol, stream, why).await,
                };
            }
            Incoming::Owner(Protocol::Grpc, stream) => (Role::Grpc, stream),
            Incoming::Owner(Protocol::Http, stream) => (Role::Http, stream),
            Incoming::Link(handshake) => match (handshake.role, handshake.admit().await) {
                (role, Ok(stream)) => (role, stream),
                (_, Err(_)) => return,
            },
        };
        match role {
            Role::Grpc => drop(self.grpc.send(Accepted(stream))),
            Role::Http => web::serve(&self.observer, stream, Ok(())).await,
            Role::Worker => workers::serve(&self.observer.driver, stream).await,
            Role::Client => admin::serve(self.observer.clone(), stream).await,
            Role::Peer | Role::Leader => {}
        }
    }
}

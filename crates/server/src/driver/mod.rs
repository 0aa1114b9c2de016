//! The one place where events reach the controller and its actions are carried out.
//!
//! The controller and the tables that its actions need are behind one lock, which is never held
//! across an await. Whatever is handed over in one [`Driver::update`] goes out as one batch.

mod actions;
mod core;
mod reports;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_controller::{Event, RecoveryMode, Request, Response};
use byway_ifrt::Cluster;
use byway_protocol::{Code, Error, Result, SessionId, WorkerId, WorkerRequest};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

pub use self::core::{Caller, Core, Waiter};
use crate::calibrations::Calibrations;
use crate::options::Options;

const REPLACEMENT_STEP: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Driver(Arc<Shared>);

struct Shared {
    options: Options,
    core: Mutex<Core>,
    timer_moved: Notify,
    calibrations: Arc<Calibrations>,
}

impl Driver {
    /// Starts keeping time on the current runtime.
    pub fn start(options: Options) -> Self {
        let core = Mutex::new(Core::new(&options));
        let (timer_moved, calibrations) = Default::default();
        let driver = Self(Arc::new(Shared { options, core, timer_moved, calibrations }));
        tokio::spawn(Calibrations::keep_collecting(driver.clone()));
        tokio::spawn(driver.clone().keep_time());
        let stalls = driver.read(|core| core.stall_reported.clone());
        tokio::spawn(crate::observe::log_stacks(driver.clone(), stalls));
        driver
    }

    pub fn options(&self) -> &Options {
        &self.0.options
    }

    pub fn calibrations(&self) -> &Arc<Calibrations> {
        &self.0.calibrations
    }

    /// Lets `change` hand over events, and then carries out all that follows from them.
    pub fn update<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.0.core.lock();
        let timer = core.controller.next_timer();
        core.now = Instant::now();
        let result = change(&mut core);
        while let Some(action) = core.controller.poll() {
            core.carry_out(action);
        }
        if core.controller.next_timer() < timer {
            self.0.timer_moved.notify_one();
        }
        result
    }

    pub fn read<T>(&self, look: impl FnOnce(&Core) -> T) -> T {
        look(&self.0.core.lock())
    }

    pub fn handle(&self, event: Event) {
        self.update(|core| core.handle(event));
    }

    /// Hands over a request at once. The future is its response, and is safe to drop.
    pub fn request(
        &self,
        session: SessionId,
        request: Request,
    ) -> impl Future<Output = Result<Response>> + use<> {
        let (sender, response) = oneshot::channel();
        self.update(|core| core.request(session, request, Waiter::Task(sender)));
        response.map(|response| response.expect("every request gets a response"))
    }

    /// For the requests that the controller answers at once.
    pub fn request_now(&self, session: SessionId, request: Request) -> Result<Response> {
        let response = tokio::task::unconstrained(self.request(session, request));
        response.now_or_never().expect("the response is immediate")
    }

    /// Asks a worker at once, outside every queue. The request fails if the worker is lost.
    pub fn ask(
        &self,
        worker: WorkerId,
        request: WorkerRequest,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        let response = self.update(|core| {
            core.controller.check_up(worker).map(|()| core.links.request(worker, request))
        });
        async { response?.await.unwrap_or_else(|_| Err(Error::new(Code::Unavailable, "no reply"))) }
    }

    /// Asks one of a worker's features.
    pub fn ask_feature(
        &self,
        worker: WorkerId,
        feature: &str,
        body: Bytes,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        self.ask(worker, WorkerRequest::Feature(feature.into(), body))
    }

    /// The workers that can take work.
    pub fn up_workers(&self) -> Vec<WorkerId> {
        self.read(|core| core.controller.up_workers().collect())
    }

    /// Any worker that can take work.
    pub fn any_worker(&self) -> Result<WorkerId> {
        self.read(|Core { controller, .. }| {
            let worker = controller.up_workers().next().unwrap_or_default();
            controller.check_up(worker).map(|()| worker)
        })
    }

    /// Makes a request that any worker can answer, and makes it again if its worker is lost. While
    /// no worker is up, it first waits for one that is being replaced.
    pub async fn despite_losses<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let must_wait = |Core { controller, .. }: &Core| {
            controller.up_workers().next().is_none()
                && controller.topology().workers().any(|worker| controller.awaits(worker))
        };
        // It may be the request that ends the workers.
        let most = if self.options().cluster.recovery.mode == RecoveryMode::Off { 2 } else { 3 };
        let mut attempts = 0;
        loop {
            while self.read(must_wait) {
                tokio::time::sleep(REPLACEMENT_STEP).await;
            }
            attempts += 1;
            match attempt().await {
                Err(error) if error.code == Code::DataLoss && attempts < most => {}
                outcome => return outcome,
            }
        }
    }

    /// Waits until every worker has been up once.
    pub fn cluster(&self) -> impl Future<Output = Arc<Cluster>> + use<> {
        self.read(|core| core.membership.formed())
    }

    async fn keep_time(self) {
        loop {
            let due = self.read(|core| core.controller.next_timer());
            if tokio::time::timeout_at(due.into(), self.0.timer_moved.notified()).await.is_err() {
                byway_transport::release_unused_buffers();
                self.update(|core| {
                    core.handle(Event::Timer);
                    core.rendezvous.expire(core.controller.oldest_epoch());
                });
            }
        }
    }
}

//! A session's executables: what the client may ask about each, and the planner of a plugin.

use std::sync::Arc;

use byway_controller::{Event, Plan, Request, RequestId, Response as Outcome};
use byway_ifrt::{Cluster, ExecutableInfo, ProgramSource, Response};
use byway_protocol::{Code, Error, Execute, Handle, Program, Result, SessionId, XlaSource};
use byway_spans::Track;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::Service;
use crate::driver::{Caller, Core, Waiter};
use crate::plugins::{ColocatedRuns, Context, FinalStep, Planner};

pub struct Executables {
    service: Service,
    cluster: Arc<Cluster>,
    colocated: ColocatedRuns,
    loaded: Mutex<FxHashMap<Handle, Arc<Executable>>>,
}

struct Executable {
    info: ExecutableInfo,
    kind: Kind,
}

enum Kind {
    Xla(Arc<Program>),
    Plugin(Box<dyn Planner>),
}

type Made = (Executable, byway_controller::Executable);

impl Executables {
    pub fn new(service: Service, cluster: Arc<Cluster>) -> Self {
        Self { service, cluster, colocated: Default::default(), loaded: Mutex::default() }
    }

    pub fn compile(self: &Arc<Self>, core: &mut Core, caller: Caller, source: ProgramSource) {
        // Any other program is ready at once, and may be a save's.
        let is_slow = matches!(source, ProgramSource::Xla { .. });
        let this = self.clone();
        let answer = async move {
            let loaded =
                this.make(caller.session, source).await.and_then(|made| this.load(caller, made));
            this.service.driver.update(|core| match loaded {
                Ok(handle) => this.describe(core, caller, handle),
                Err(error) => core.respond(caller, Err(error)),
            });
        };
        if is_slow {
            self.unless_cancelled(core, caller, answer)
        } else {
            drop(tokio::spawn(answer))
        }
    }

    pub fn describe(&self, core: &mut Core, caller: Caller, handle: Handle) {
        match self.find(handle) {
            Ok(found) => core.respond(caller, Ok(Response::Executable(handle, &found.info))),
            Err(error) => core.respond(caller, Err(error)),
        }
    }

    /// Answers a request for an executable's text or costs.
    pub fn inspect(&self, core: &mut Core, caller: Caller, handle: Handle) {
        let program = self.find(handle).and_then(|found| match &found.kind {
            Kind::Xla(program) => Ok(program.clone()),
            Kind::Plugin(_) => Err(Error::new(Code::Unimplemented, "this is no XLA program")),
        });
        let Service { driver, compiler, .. } = self.service.clone();
        self.unless_cancelled(core, caller, async move {
            let inspection = async { compiler.inspect(program?).await }.await;
            driver.update(|core| core.respond(caller, inspection.map(Response::Inspection)));
        });
    }

    pub fn forget(&self, handle: Handle) {
        self.loaded.lock().remove(&handle);
    }

    pub fn execute(&self, core: &mut Core, caller: Caller, run: Execute) {
        let found = self.loaded.lock().get(&run.executable).cloned();
        let (request, waiter) = match found.as_deref() {
            Some(Executable { kind: Kind::Plugin(planner), .. })
                if planner.shows_ticket() && run.args.len() == 1 =>
            {
                let own = core.sessions.find(caller.session);
                own.into_iter().for_each(|own| own.tickets.show(run.ticket, run.args[0]));
                return core.respond(Caller { is_streamed: true, ..caller }, Ok(Response::Done));
            }
            Some(Executable { kind: Kind::Plugin(planner), .. }) => {
                let plan = self.plan(core, caller.session, &**planner, &run);
                (Request::ExecutePlan(run, plan), Waiter::Client(caller))
            }
            Some(Executable { info, .. }) if byway_spans::is_on() => {
                (Request::Execute(run), Waiter::TracedLaunch(caller, info.name.as_str().into()))
            }
            _ => (Request::Execute(run), Waiter::Client(caller)),
        };
        core.request(caller.session, request, waiter);
    }

    fn find(&self, handle: Handle) -> Result<Arc<Executable>> {
        let unknown =
            || Error::invalid(format!("this session has no executable with handle {handle}"));
        self.loaded.lock().get(&handle).cloned().ok_or_else(unknown)
    }

    async fn make(&self, session: SessionId, source: ProgramSource) -> Result<Made> {
        let Service { compiler, plugins, .. } = &self.service;
        let planner = match source {
            ProgramSource::Xla { module, options, devices, replicas, callbacks } => {
                let source = XlaSource { digest: [0; 32], module, options, devices, replicas };
                let (info, program, results) = compiler.compile(source, callbacks).await?;
                let executable = Executable { info, kind: Kind::Xla(program.clone()) };
                return Ok((executable, byway_controller::Executable::Xla(program, results)));
            }
            ProgramSource::Colocated(program) => {
                plugins.compile_colocated(session, program, self.colocated.clone())?
            }
            ProgramSource::Plugin(text) => plugins.compile(&self.cluster, &text)?,
        };
        let (name, devices, donated) = (planner.name(), planner.devices(), planner.donated());
        let info = ExecutableInfo { name, devices, compiled: None, donated: donated.clone() };
        let executable = Executable { info, kind: Kind::Plugin(planner) };
        Ok((executable, byway_controller::Executable::Plugin { donated }))
    }

    fn load(&self, caller: Caller, (executable, code): Made) -> Result<Handle> {
        let loaded = self.service.driver.request_now(caller.session, Request::Load(code))?;
        let Outcome::Loaded(handle) = loaded else { unreachable!("a load gives a handle") };
        self.loaded.lock().insert(handle, Arc::new(executable));
        Ok(handle)
    }

    /// Plans one run, and has its final step follow the plan's end, also if the session has ended.
    fn plan(
        &self,
        core: &mut Core,
        session: SessionId,
        planner: &dyn Planner,
        run: &Execute,
    ) -> Result<(Box<Plan>, RequestId)> {
        let (mut plan, args) = Plan::new(&core.controller().arrays(session, &run.args)?);
        let final_step: FinalStep = planner.plan(
            Context { core, session, stream: run.stream, ticket: run.ticket },
            &mut plan,
            args,
        )?;
        let (sender, ended) = oneshot::channel();
        let (id, driver) = (core.expect(Waiter::Task(sender)), self.service.driver.clone());
        let span = byway_spans::scope(Track::Task, || planner.name());
        tokio::spawn(async move {
            let outcome = ended.await.expect("every request gets a response");
            let status = final_step.run(outcome.map(drop)).await;
            driver.handle(Event::PlanFinished(id, status));
            drop(span);
        });
        Ok((Box::new(plan), id))
    }

    /// Runs `answer`, which answers a request that the client cannot stop waiting for.
    fn unless_cancelled(
        &self,
        core: &mut Core,
        caller: Caller,
        answer: impl Future<Output = ()> + Send + 'static,
    ) {
        let Ok(session) = core.sessions.find(caller.session) else { return };
        let (driver, cancelled) = (self.service.driver.clone(), session.cancel_compiles.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = answer => {}
                () = cancelled.notified() => {
                    driver.update(|core| core.respond(caller, Err(Error::interrupted())))
                }
            }
        });
    }
}

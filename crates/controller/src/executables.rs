//! A session's executables, their runs, and the donation of their arguments.

use std::sync::Arc;

use byway_protocol::{CALLBACK_STREAM, Error, Execute, Handle, OpId, ProgramId, Result, SessionId};

use crate::waits::AfterWait;
use crate::{Array, Controller, Effect, Executable, NewHandles, Plan, RequestId, Response};

#[derive(Clone)]
pub struct Loaded {
    /// A plugin has none.
    pub program: Option<ProgramId>,
    donated: Arc<[u32]>,
}

/// How a run ended, kept until the client asks.
pub enum RunStatus {
    /// With the request that is waiting for it.
    Running(Option<RequestId>),
    Ended(Result<()>),
}

/// What must be told of a run's end.
#[derive(Debug, Clone, Copy)]
pub struct RunEnd {
    session: SessionId,
    status: Option<Handle>,
    effect: Option<u64>,
}

type Planned = Result<(Box<Plan>, RequestId)>;

impl Controller {
    pub(crate) fn load(&mut self, session: SessionId, executable: Executable) -> Result<Handle> {
        let own = self.session(session)?;
        let handle = own.new_handle();
        let loaded = match executable {
            Executable::Plugin { donated } => Loaded { program: None, donated: donated.into() },
            Executable::Xla(program, results) => {
                own.callback_queue =
                    program.callbacks.as_ref().map(|c| c.queue).or(own.callback_queue);
                let donated = program.signature.donated[..].into();
                Loaded { program: Some(self.load_program(program, results)?), donated }
            }
        };
        self.session(session)?.executables.insert(handle, loaded);
        Ok(handle)
    }

    pub(crate) fn unload(&mut self, executable: Loaded) {
        executable.program.into_iter().for_each(|program| self.release_program(program));
    }

    /// Queues a run, and answers from metadata. Only a run that is queued consumes its arguments.
    pub(crate) fn execute(
        &mut self,
        session: SessionId,
        run: Execute,
        plan: Option<Planned>,
    ) -> Result<Response> {
        let plan_id = plan.as_ref().and_then(|plan| Some(plan.as_ref().ok()?.1));
        let mut status = None;
        let started = self.open_status(session, &run).and_then(|opened| {
            status = opened;
            self.start_run(RunEnd { session, status, effect: None }, &run, plan)
        });
        let (executable, op, arrays) = match started {
            Ok(started) => started,
            Err(error) => {
                plan_id.into_iter().for_each(|id| self.respond(id, Err(error.clone())));
                self.refuse_run(session, &run, status, &error)?;
                return Err(error);
            }
        };
        let mut handles = None;
        let bound = if run.results.is_empty() {
            let own = self.session(session)?;
            let results = Vec::from_iter(arrays.iter().map(|a| (own.new_handle(), a.spec.clone())));
            let names = Vec::from_iter(results.iter().map(|result| result.0));
            handles = Some(Box::new(NewHandles { results, status }));
            self.bind(session, &names, Ok(arrays))
        } else {
            self.bind(session, &run.results, Ok(arrays))
        };
        let donated = executable.donated.iter().filter(|&&n| !run.keep.contains(&(n as i32)));
        self.delete(session, donated.filter_map(|&n| run.args.get(n as usize).copied()));
        bound.map(|()| Response::Started { op, handles })
    }

    pub(crate) fn fetch_status(
        &mut self,
        session: SessionId,
        id: RequestId,
        handle: Handle,
    ) -> Result<()> {
        let statuses = &mut self.session(session)?.statuses;
        match statuses.remove(&handle) {
            Some(RunStatus::Running(None)) => {
                _ = statuses.insert(handle, RunStatus::Running(Some(id)))
            }
            Some(RunStatus::Ended(result)) => self.respond(id, result.map(|()| Response::Done)),
            other => {
                statuses.extend(other.map(|awaited| (handle, awaited)));
                return Err(Error::invalid(format!(
                    "no status with handle {handle} is left to fetch"
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn end_run(&mut self, run: RunEnd, result: Result<()>) {
        let Some(session) = self.sessions.get_mut(&run.session) else { return };
        if let Some(effect) = run.effect {
            session.effects.end(effect, &result);
            self.parked.may_move = true;
        }
        let Some(status) = run.status else { return };
        match session.statuses.remove(&status) {
            Some(RunStatus::Running(Some(id))) => self.respond(id, result.map(|()| Response::Done)),
            _ => drop(session.statuses.insert(status, RunStatus::Ended(result))),
        }
    }

    fn open_status(&mut self, session: SessionId, run: &Execute) -> Result<Option<Handle>> {
        if !run.wants_status {
            return Ok(None);
        }
        let own = self.session(session)?;
        let status = run.status.unwrap_or_else(|| own.new_handle());
        if let Some(RunStatus::Running(Some(displaced))) =
            own.statuses.insert(status, RunStatus::Running(None))
        {
            let error = Error::invalid(format!("status handle {status} was used again"));
            self.respond(displaced, Err(error));
        }
        Ok(Some(status))
    }

    fn start_run(
        &mut self,
        mut end: RunEnd,
        run: &Execute,
        plan: Option<Planned>,
    ) -> Result<(Loaded, Option<OpId>, Vec<Array>)> {
        let (session, handle) = (end.session, run.executable);
        let unknown =
            || Error::invalid(format!("this session has no executable with handle {handle}"));
        let executable =
            self.session(session)?.executables.get(&handle).cloned().ok_or_else(unknown)?;
        let args = self.arrays(session, &run.args)?;
        let (op, results) = match (executable.program, plan) {
            (Some(program), None) => {
                let code = &self.programs[&program].program;
                if run.stream == CALLBACK_STREAM {
                    return Err(Error::invalid(format!(
                        "a Python callback cannot run {} on the cluster: it would wait behind the \
                         program that is waiting for the callback",
                        code.signature.name
                    )));
                }
                let has_callbacks = code.callbacks.is_some();
                let (op, results) = self.launch(session, run.stream, program, args)?;
                if has_callbacks {
                    end.effect =
                        Some(self.session(session)?.effects.start(Effect::Callback, run.stream));
                }
                if has_callbacks || end.status.is_some() {
                    self.wait(session, vec![op], &[], AfterWait::EndRun(end));
                }
                (Some(op), results)
            }
            (None, Some(planned)) => {
                let (plan, id) = planned?;
                let effect = plan.effect;
                let started = self.run_plan(session, id, *plan, args)?;
                let effects = &mut self.session(session)?.effects;
                end.effect = effect.map(|effect| effects.start(effect, run.stream));
                self.runs.end_when_finished(id, end);
                started
            }
            _ => return Err(Error::invalid("only a plugin program runs by a plan")),
        };
        Ok((executable, op, results))
    }

    /// Puts the error in the handles that the client has chosen, since it may not read the response.
    fn refuse_run(
        &mut self,
        session: SessionId,
        run: &Execute,
        status: Option<Handle>,
        error: &Error,
    ) -> Result<()> {
        let statuses = &mut self.session(session)?.statuses;
        match status {
            Some(status) if run.status.is_some() => {
                statuses.insert(status, RunStatus::Ended(Err(error.clone())));
            }
            Some(status) => drop(statuses.remove(&status)),
            None => {}
        }
        self.bind(session, &run.results, Err(error.clone()))
    }
}

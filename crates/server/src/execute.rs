//! A session's executables, and their runs.

use std::sync::Arc;

use byway_controller::Array;
use byway_ifrt::{ExecutableInfo, Execute, Handle, Response, Ticket};
use byway_link::{CALLBACK_STREAM, Error, Program, ProgramId, Result, SessionId};

use crate::hub::{Hub, State};
use crate::plan::{self, Planner};
use crate::script::Effect;

pub struct Executable {
    pub info: ExecutableInfo,
    pub code: Code,
}

pub enum Code {
    Xla(ProgramId, Arc<Program>),
    Plugin(Box<dyn Planner>),
}

/// How a run ended, kept until the client asks.
pub enum RunStatus {
    /// With the request that is waiting for it.
    Running(Option<Ticket>),
    Ended(Result<()>),
}

impl State {
    pub fn executable(&mut self, session: SessionId, handle: Handle) -> Result<Arc<Executable>> {
        let unknown =
            || Error::invalid(format!("this session has no executable with handle {handle}"));
        self.session(session).executables.get(&handle).cloned().ok_or_else(unknown)
    }

    pub fn unload(&mut self, executable: &Executable) {
        if let Code::Xla(program, _) = executable.code {
            self.controller.release_program(program);
        }
    }

    /// Queues a run and answers at once, from metadata.
    pub fn execute(&mut self, hub: &Arc<Hub>, id: SessionId, ticket: Ticket, run: Execute) {
        let status =
            run.wants_status.then(|| run.status.unwrap_or_else(|| self.session(id).new_handle()));
        if let Some(status) = status
            && let Some(RunStatus::Running(Some(displaced))) =
                self.session(id).statuses.insert(status, RunStatus::Running(None))
        {
            let error = Error::invalid(format!("status handle {status} was used again"));
            self.acknowledge(id, displaced, Err(error));
        }
        let results = self.start_run(hub, id, &run, status);
        match (status, &results) {
            // Only a client that chose the handle will ask for the status of a refused run.
            (Some(status), Err(error)) if run.status.is_some() => {
                self.end_run(id, status, Err(error.clone()))
            }
            (Some(status), Err(_)) => drop(self.session(id).statuses.remove(&status)),
            _ => {}
        }
        match results {
            Ok(arrays) if run.results.is_empty() => {
                let session = self.session(id);
                let named: Vec<_> =
                    arrays.iter().map(|a| (session.new_handle(), a.spec().clone())).collect();
                let handles: Vec<Handle> = named.iter().map(|result| result.0).collect();
                let bound = self.controller.bind(id, &handles, Ok(arrays));
                self.respond(id, ticket, bound.map(|()| Response::FirstRun(&named, status)));
            }
            results => {
                let bound = self.controller.bind(id, &run.results, results);
                self.acknowledge(id, ticket, bound);
            }
        }
        if let Some(executable) = self.session(id).executables.get(&run.executable).cloned() {
            let donated =
                executable.info.donated.iter().filter(|&&n| !run.keep.contains(&(n as i32)));
            self.controller.delete(id, donated.filter_map(|&n| run.args.get(n as usize).copied()));
        }
    }

    pub fn fetch_status(&mut self, id: SessionId, ticket: Ticket, handle: Handle) {
        let statuses = &mut self.session(id).statuses;
        let result = match statuses.remove(&handle) {
            Some(RunStatus::Running(None)) => {
                return drop(statuses.insert(handle, RunStatus::Running(Some(ticket))));
            }
            Some(RunStatus::Ended(result)) => result,
            other => {
                statuses.extend(other.map(|awaited| (handle, awaited)));
                Err(Error::invalid(format!("no status with handle {handle} is left to fetch")))
            }
        };
        self.acknowledge(id, ticket, result);
    }

    pub fn end_run(&mut self, id: SessionId, status: Handle, result: Result<()>) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        match session.statuses.remove(&status) {
            Some(RunStatus::Running(Some(ticket))) => self.acknowledge(id, ticket, result),
            _ => drop(session.statuses.insert(status, RunStatus::Ended(result))),
        }
    }

    fn start_run(
        &mut self,
        hub: &Arc<Hub>,
        id: SessionId,
        run: &Execute,
        status: Option<Handle>,
    ) -> Result<Vec<Array>> {
        let executable = self.executable(id, run.executable)?;
        let args = self.controller.arrays(id, &run.args)?;
        match &executable.code {
            Code::Xla(..) if run.stream == CALLBACK_STREAM => Err(Error::invalid(format!(
                "a Python callback cannot run {} on the cluster: it would wait behind the program \
                 that is waiting for the callback",
                executable.info.name
            ))),
            Code::Xla(program, code) => {
                let (op, results) = self.controller.launch(id, run.stream, *program, args)?;
                if code.callbacks.is_some() {
                    let effect =
                        self.session(id).script.effects.start(Effect::Callback, run.stream);
                    let wait = self.controller.wait_for_ops(&[op]);
                    self.then(wait, move |state, result| state.end_effect(id, effect, &result));
                }
                if byway_spans::is_on() {
                    byway_spans::enter(op.0, byway_spans::Track::Queue, &executable.info.name);
                    let wait = self.controller.wait_for_ops(&[op]);
                    self.then(wait, move |_, _| byway_spans::leave(op.0));
                }
                if let Some(status) = status {
                    let wait = self.controller.wait_for_ops(&[op]);
                    self.then(wait, move |state, result| state.end_run(id, status, result));
                }
                Ok(results)
            }
            Code::Plugin(planner) => plan::run(hub, self, id, &**planner, args, run.stream, status),
        }
    }
}

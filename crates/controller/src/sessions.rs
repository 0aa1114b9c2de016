//! A client's session, and the dispatch of its requests.

use byway_protocol::{
    CallbackQueueId, Code, Command, Error, FIRST_SERVER_HANDLE, Handle, OpId, Result, SessionId,
    WorkerId,
};
use rustc_hash::FxHashMap;

use crate::effects::{Effects, Selection};
use crate::executables::{Loaded, RunStatus};
use crate::failure::client_gone;
use crate::parked::Condition;
use crate::waits::AfterWait;
use crate::{Array, Controller, Request, RequestId, Response};

#[derive(Default)]
pub struct Session {
    /// An array, the error that took its place, or `None` once it was deleted or donated.
    pub arrays: FxHashMap<Handle, Option<Result<Array>>>,
    pub executables: FxHashMap<Handle, Loaded>,
    pub statuses: FxHashMap<Handle, RunStatus>,
    /// Its newest launch on each worker that has not been sent yet.
    pub last_launch: Vec<Option<OpId>>,
    /// Its newest task in each lane that has not been sent yet.
    pub last_in_lane: FxHashMap<u64, OpId>,
    pub unfinished: usize,
    pub full: bool,
    pub is_paced: bool,
    /// Whether it has let go of an array since its log was last trimmed.
    pub has_released: bool,
    pub effects: Effects,
    /// The newest op and the newest effect at the last first Ctrl-C.
    pub mark: (OpId, u64),
    /// Where the callbacks of its programs go.
    pub callback_queue: Option<CallbackQueueId>,
    /// Where the workers ask for its modules.
    pub module_queue: Option<CallbackQueueId>,
    /// The incarnation that made each piece of state on a worker.
    pub claims: FxHashMap<(WorkerId, u64), u64>,
    /// The newest incarnation of each worker on which its colocated Python has run.
    pub ran_python: FxHashMap<WorkerId, u64>,
    handles_given: u64,
}

/// How much a session holds.
#[derive(Debug, Default, Clone, Copy)]
pub struct SessionSize {
    /// Its handles of arrays.
    pub arrays: usize,
    /// Its executables.
    pub executables: usize,
    /// Its unfinished ops.
    pub ops: usize,
}

impl Session {
    pub fn new_handle(&mut self) -> Handle {
        self.handles_given += 1;
        Handle(FIRST_SERVER_HANDLE + self.handles_given)
    }
}

impl Controller {
    /// How much a session holds.
    pub fn session_size(&self, session: SessionId) -> SessionSize {
        let size = |own: &Session| SessionSize {
            arrays: own.arrays.len(),
            executables: own.executables.len(),
            ops: own.unfinished,
        };
        self.sessions.get(&session).map(size).unwrap_or_default()
    }

    pub(crate) fn open_session(&mut self, session: SessionId) {
        let last_launch = vec![None; self.workers.len()];
        self.sessions.insert(session, Session { last_launch, ..Session::default() });
        self.start_recovery(session);
        self.notices.must_review = true;
    }

    /// Frees a session's arrays and drops its work, apart from launches and transfers under way.
    pub(crate) fn close_session(&mut self, session: SessionId) {
        let Some(closed) = self.sessions.remove(&session) else { return };
        self.end_recovery(session, &ended());
        for array in closed.arrays.into_values().flatten().flatten() {
            self.buffers.release(&array.shards);
        }
        let unwanted = self.select_ops(|op| op.session == session && !op.committed);
        self.fail_all(unwanted, &client_gone());
        self.send(self.topology().workers().collect(), Command::EndSession(session));
        closed.executables.into_values().for_each(|executable| self.unload(executable));
        for status in closed.statuses.into_values() {
            if let RunStatus::Running(Some(id)) = status {
                self.respond(id, Err(ended()));
            }
        }
        self.parked.may_move = true;
    }

    pub(crate) fn session(&mut self, id: SessionId) -> Result<&mut Session> {
        self.sessions.get_mut(&id).ok_or_else(ended)
    }

    pub(crate) fn take_request(&mut self, session: SessionId, id: RequestId, request: Request) {
        if let Some(result) = self.try_request(session, id, request).transpose() {
            self.respond(id, result);
        }
    }

    /// Gives `None` if the response is left to another method.
    fn try_request(
        &mut self,
        session: SessionId,
        id: RequestId,
        request: Request,
    ) -> Result<Option<Response>> {
        match request {
            Request::Execute(run) => return self.execute(session, run, None).map(Some),
            Request::ExecutePlan(run, plan) => {
                return self.execute(session, run, Some(plan)).map(Some);
            }
            Request::Destruct(handles) => self.destruct(session, &handles),
            Request::Delete(handles) => self.delete(session, handles),
            Request::Upload(uploads) => {
                let all: Vec<_> =
                    uploads.into_iter().map(|one| self.upload(session, one)).collect();
                all.into_iter().collect::<Result<()>>()?
            }
            Request::Download { array, shard, strides } => {
                return self.download(session, array, shard, strides).map(Some);
            }
            Request::Regroup { inputs, results, donate, how } => {
                let arrays = self.arrays(session, &inputs);
                let arrays = arrays.and_then(|arrays| self.regroup(session, &arrays, how));
                self.bind(session, &results, arrays)?;
                if donate {
                    self.delete(session, inputs);
                }
            }
            Request::Fail(handles, error) => self.bind(session, &handles, Err(error))?,
            Request::IsDeleted(handle) => {
                return Ok(Some(Response::Deleted(self.is_deleted(session, handle)?)));
            }
            Request::Load(executable) => {
                return Ok(Some(Response::Loaded(self.load(session, executable)?)));
            }
            Request::Unload(handle) => {
                let executable = self.session(session)?.executables.remove(&handle);
                executable.into_iter().for_each(|executable| self.unload(executable));
            }
            Request::Paced => {
                self.session(session)?.is_paced = true;
                self.parked.may_move = true;
            }
            Request::DisableRecovery => self.disable_recovery(session),
            Request::ServeModules(queue) => self.session(session)?.module_queue = Some(queue),
            Request::Mark => self.mark(session)?,
            Request::Interrupt(error) => self.interrupt(session, &error)?,
            waiting => return self.start_waiting(session, id, waiting).map(|()| None),
        }
        Ok(Some(Response::Done))
    }

    fn start_waiting(&mut self, session: SessionId, id: RequestId, request: Request) -> Result<()> {
        match request {
            Request::Wait(handles) => {
                let arrays = self.arrays(session, &handles)?;
                self.wait(session, Vec::new(), &arrays, AfterWait::Respond(id));
            }
            Request::WaitForOp(op) => self.wait(session, vec![op], &[], AfterWait::Respond(id)),
            Request::DownloadAgain(op) => {
                self.download_again(session, op)?;
                self.wait(session, vec![op], &[], AfterWait::Respond(id));
            }
            Request::RunPlan(args, plan) => {
                let args = self.arrays(session, &args)?;
                self.run_plan(session, id, *plan, args)?;
            }
            Request::FetchStatus(handle) => self.fetch_status(session, id, handle)?,
            Request::Read => self.park(session, id, Condition::Readable, None),
            Request::Grant(stream) => self.grant(session, id, stream),
            Request::Finish { timeout, stream } => {
                let selection = Selection { mark: self.session(session)?.effects.mark(), stream };
                self.park(session, id, Condition::EffectsEnded(selection), timeout);
            }
            Request::Settle(timeout) => self.park(session, id, Condition::Settled, timeout),
            other => unreachable!("{other:?} is answered at once"),
        }
        Ok(())
    }
}

pub fn ended() -> Error {
    Error::new(Code::Cancelled, "the session has ended")
}

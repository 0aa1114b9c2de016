//! Answers the `byway` command and the client package, whose requests never wait behind a session.

mod direct;
mod dump;
mod imports;
mod session;

use bytes::Bytes;
use byway_controller::{Event, Response};
use byway_protocol::{
    AdminRequest, CallbackMessage, CallbackQueueId, Code, Error, LogLine, LogRequest, Output,
    Result, SessionRequest, WorkerId, encode,
};
use byway_transport::{Outbox, Stream};

use crate::calibrations::Calibration;
use crate::driver::{Driver, Waiter};
use crate::logs::Reader;
use crate::observe::{Observer, Scope, Trace};

/// What one connection has opened. It all ends with the connection.
struct Connection {
    driver: Driver,
    observer: Observer,
    callback_queues: Vec<CallbackQueueId>,
    calibration: Option<Calibration>,
    trace: Option<Trace>,
    lines: Option<Reader>,
    outbox: Outbox,
}

pub async fn serve(observer: Observer, stream: Stream) {
    let (mut inbox, outbox) = stream.into_link();
    let (callback_queues, calibration, trace, lines) = Default::default();
    let driver = observer.driver.clone();
    let mut connection =
        Connection { driver, observer, callback_queues, calibration, trace, lines, outbox };
    let mut next = inbox.next().await;
    while let Ok(frame) = next {
        if let AdminRequest::Session(secret, SessionRequest::Upload { ticket, parts, size }) =
            frame.message
        {
            let Connection { driver, outbox, .. } = &connection;
            let upload = async {
                let id = driver.read(|core| core.sessions.with_secret(secret))?;
                direct::upload(driver, id, (ticket, parts, size), &mut inbox, outbox).await
            };
            outbox.send(&upload.await.map(|()| Bytes::new()));
            next = inbox.next().await;
            continue;
        }
        // Reading on shows when the caller hangs up on a request that waits.
        let mut following = std::pin::pin!(inbox.next());
        tokio::select! {
            biased;
            answer = connection.answer(frame.message) => connection.outbox.send(&answer),
            _ = &mut following => break,
        }
        next = following.await;
    }
    connection.driver.update(|core| {
        for &queue in &connection.callback_queues {
            core.callbacks.close(queue);
            core.handle(Event::CloseCallbackQueue(queue));
        }
    });
}

impl Connection {
    async fn answer(&mut self, request: AdminRequest) -> Result<Bytes> {
        let (driver, tracer) = (&self.driver.clone(), &self.observer.tracer);
        let no_trace = || Error::new(Code::FailedPrecondition, "no trace has been started");
        Ok(match request {
            AdminRequest::Status => encode(&self.observer.status().await),
            AdminRequest::Readiness => encode(&driver.read(|core| core.controller().readiness())),
            AdminRequest::Stacks => encode(&crate::observe::stacks(driver).await),
            AdminRequest::Memory(device) => encode(&self.observer.memory(device).await?),
            AdminRequest::Drain(worker) => encode(&drain(driver, worker).await?),
            AdminRequest::Platform => encode(&driver.cluster().await.platform),
            AdminRequest::DescribeSafetensors(location) => {
                encode(&describe(driver, location).await?)
            }
            AdminRequest::OpenCalibration { sink } => {
                self.calibration = Some(Calibration::open(driver, sink));
                Bytes::new()
            }
            AdminRequest::ReadCalibration => {
                let none = || Error::invalid("no calibration is open");
                encode(&self.calibration.as_ref().ok_or_else(none)?.read().await?)
            }
            AdminRequest::OpenCallbackQueue => driver.update(|core| {
                let queue = core.callbacks.open();
                core.handle(Event::OpenCallbackQueue(queue));
                self.callback_queues.push(queue);
                encode(&queue)
            }),
            AdminRequest::TakeCallback(queue) => {
                let message = driver.update(|core| core.callbacks.take(queue)).await?;
                if let CallbackMessage::Call(_, body) = &message {
                    driver.update(|core| core.counters.relayed_bytes += body.len() as u64);
                }
                encode(&message)
            }
            AdminRequest::AnswerCallback(queue, number, answer) => driver.update(|core| {
                core.counters.relayed_bytes += answer.body.len() as u64;
                core.handle(Event::CallbackAnswered { queue, number, answer });
                Bytes::new()
            }),
            AdminRequest::WriteLogs(output) => encode(&self.write_logs(output)?),
            AdminRequest::ReadLogs(request) => encode(&self.read_logs(request).await?),
            AdminRequest::NextLines => {
                let reader =
                    self.lines.as_ref().ok_or_else(|| Error::invalid("no log is followed"))?;
                encode(&reader.take().await.unwrap_or_default())
            }
            AdminRequest::StartProfile(options) => {
                let options = byway_profile::Options::from_json(options.as_bytes())?;
                if !driver.read(|core| core.membership.is_formed()) {
                    let message = "the cluster is still waiting for its workers to join";
                    return Err(Error::new(Code::FailedPrecondition, message));
                }
                let workers = (0..driver.options().cluster.workers).map(WorkerId).collect();
                let scope = Scope { options, workers, has_controller: true, run: None };
                self.trace = Some(tracer.start(scope).await?);
                Bytes::new()
            }
            AdminRequest::StopProfile => {
                encode(&self.trace.take().ok_or_else(no_trace)?.stop().await.0)
            }
            AdminRequest::ProfileClock => encode(&tracer.clock().ok_or_else(no_trace)?),
            AdminRequest::Session(secret, request) => {
                let id = driver.read(|core| core.sessions.with_secret(secret))?;
                session::answer(driver, id, request, &mut self.lines, &self.outbox).await?
            }
        })
    }

    fn write_logs(&self, Output { worker, pid, lines, has_ended }: Output) -> Result<()> {
        self.check(worker)?;
        self.driver.update(|core| {
            lines.iter().for_each(|text| core.log(worker, pid, None, text));
            if has_ended {
                core.handle(Event::ProcessEnded { worker, pid, cause: "its process ended".into() });
            }
        });
        Ok(())
    }

    async fn read_logs(&mut self, request: LogRequest) -> Result<Vec<LogLine>> {
        request.worker.map_or(Ok(()), |worker| self.check(worker))?;
        let lines = self.driver.update(|core| {
            if request.follow {
                self.lines = Some(core.logs.follow(request.worker));
            }
            core.logs.read(request)
        });
        lines.await
    }

    fn check(&self, worker: WorkerId) -> Result<()> {
        let count = self.driver.options().cluster.workers;
        let unknown = || Error::invalid(format!("there is no worker {worker} among the {count}"));
        (worker.0 < count).then_some(()).ok_or_else(unknown)
    }
}

/// Gives the host and process id of the worker's successor, if it has one.
async fn drain(driver: &Driver, worker: WorkerId) -> Result<Option<(String, u32)>> {
    let (sender, response) = tokio::sync::oneshot::channel();
    driver.update(|core| {
        let id = core.expect(Waiter::Task(sender));
        core.handle(Event::Drain(id, worker));
    });
    Ok(match response.await.expect("every request gets a response")? {
        Response::Moved(process) => Some((process.host, process.pid)),
        _ => None,
    })
}

/// Has a worker list the tensors of the safetensors model at a location.
async fn describe(driver: &Driver, location: String) -> Result<Bytes> {
    let read = async || {
        let worker = driver.any_worker()?;
        let reply = driver.ask_feature(worker, byway_checkpoint::FEATURE, location.clone().into());
        reply
            .await
            .map_err(|error| error.context(format!("worker {worker} cannot read {location}")))
    };
    driver.despite_losses(read).await
}

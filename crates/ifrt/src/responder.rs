//! Numbers the responses of a session, so that the client lets go of its user contexts.
//!
//! The client keeps a Python traceback for each request until a response lists it as destroyed and
//! every response with a lower `seq_num` has been consumed. It never consumes errors or the answers
//! to batched deletes and destructs, so one of those in the sequence would block it for good.

use byway_protocol::Result;

use crate::proto::ifrt_request::Request as Wire;
use crate::{Response, proto, response};

/// The future of every deletion. Only by this handle can its check be told from others.
pub(crate) const DELETION_FUTURE: u64 = READY_FUTURE + 1;

/// The future of every executable, which is ready when its compile request is answered.
pub(crate) const READY_FUTURE: u64 = 1 << 48;

const _: () = assert!(DELETION_FUTURE < byway_protocol::FIRST_SERVER_HANDLE);

/// The client holds on to the answer to `init`, so it is numbered out of everyone's way.
const INIT_NUMBER: i64 = i64::MAX / 2;

/// What the answer to a request must say about that request.
#[derive(Debug, Clone, Copy)]
pub struct ReplyTo {
    pub(crate) op: u64,
    pub(crate) context: u64,
    pub(crate) kind: Kind,
}

macro_rules! kinds {
    ($($kind:ident = $wire:ident,)+) => {
        /// Which response type the client expects.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind,)+ CheckDeletion, Refused }

        impl Kind {
            pub(crate) fn of(request: &Wire) -> Self {
                match request {
                    Wire::CheckFutureRequest(check) if check.future_handle == DELETION_FUTURE => {
                        Self::CheckDeletion
                    }
                    $(Wire::$wire(_) => Self::$kind,)+
                    _ => Self::Refused,
                }
            }
        }
    };
}

kinds! {
    Init = InitRequest,
    CheckFuture = CheckFutureRequest,
    MakeArray = MakeArrayFromHostBufferRequest,
    MakeArrays = MakeArraysFromHostBufferShardsRequest,
    MakeErrors = MakeErrorArraysRequest,
    Assemble = AssembleArrayFromSingleDeviceArraysRequest,
    Disassemble = DisassembleIntoSingleDeviceArraysRequest,
    ReplicatedShard = FullyReplicatedShardRequest,
    Remap = RemapArraysRequest,
    Copy = CopyArraysRequest,
    Reshard = ReshardArraysRequest,
    Bitcast = BitcastArraysRequest,
    CopyToHost = CopyToHostBufferRequest,
    CheckValues = CheckValueReadyRequest,
    Hash = HashValuesRequest,
    Delete = DeleteArrayRequest,
    IsDeleted = IsArrayDeletedRequest,
    Destruct = DestructArrayRequest,
    Compile = CompileRequest,
    Metadata = LoadedExecutableMetadataRequest,
    Execute = LoadedExecutableExecuteRequest,
    Unload = LoadedExecutableDestructRequest,
    Costs = LoadedExecutableCostAnalysisRequest,
    Text = LoadedExecutableHumanReadableProgramTextRequest,
    FetchResult = LoadedExecutableFetchExecuteResultRequest,
    Cancel = CancelExecutionRequest,
    Assignment = GetDefaultDeviceAssignmentRequest,
    Layout = GetDefaultLayoutRequest,
}

/// Encodes one session's responses. They must be sent in the order in which they were encoded.
#[derive(Debug, Default)]
pub struct Responder {
    next_number: i64,
    finished_contexts: Vec<u64>,
}

impl Responder {
    /// The answer to the request that `reply_to` came with.
    pub fn respond(
        &mut self,
        reply_to: ReplyTo,
        result: Result<Response<'_>>,
    ) -> proto::IfrtResponse {
        let mut metadata =
            proto::ifrt_response::Metadata { op_id: reply_to.op, ..Default::default() };
        if reply_to.context != 0 {
            self.finished_contexts.push(reply_to.context);
        }
        let response = match response::encode(reply_to.kind, result) {
            Ok(response) => Some(response),
            Err(error) => {
                metadata.status = Some(response::status(&error));
                None
            }
        };
        match reply_to.kind {
            _ if response.is_none() => {}
            Kind::Init => metadata.seq_num = INIT_NUMBER,
            Kind::Delete | Kind::Destruct | Kind::CheckDeletion => {}
            _ => {
                metadata.seq_num = self.next_number;
                metadata.destroyed_user_context_ids = std::mem::take(&mut self.finished_contexts);
                self.next_number += 1;
            }
        }
        proto::IfrtResponse { response_metadata: Some(metadata), response }
    }
}

#[cfg(test)]
mod tests {
    use byway_protocol::Error;

    use super::*;

    #[test]
    fn only_responses_that_the_client_consumes_are_numbered_and_each_context_is_released_once() {
        let mut responder = Responder::default();
        let mut respond = |kind, context, result| {
            let response = responder.respond(ReplyTo { op: 1, context, kind }, result);
            let metadata = response.response_metadata.unwrap();
            (metadata.seq_num, metadata.destroyed_user_context_ids)
        };
        assert_eq!(respond(Kind::Execute, 7, Ok(Response::Done)), (0, vec![7]));
        assert_eq!(respond(Kind::Destruct, 0, Ok(Response::Done)), (0, vec![]));
        assert_eq!(respond(Kind::CheckDeletion, 0, Ok(Response::Done)), (0, vec![]));
        assert_eq!(respond(Kind::Execute, 7, Err(Error::invalid("no"))), (0, vec![]));
        assert_eq!(respond(Kind::CheckValues, 8, Ok(Response::Done)), (1, vec![7, 8]));
    }
}

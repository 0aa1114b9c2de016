//! The IFRT Proxy service.

use std::sync::Arc;

use bytes::Bytes;
use byway_ifrt::proto::grpc_ifrt_service_server::{GrpcIfrtService, GrpcIfrtServiceServer};
use byway_ifrt::proto::{self, Empty, HostBufferChunk, HostBufferName};
use byway_ifrt::{StoreBody, negotiate};
use byway_protocol::{Code, Error, Handle, SessionId};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::body::Body;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use super::{Accepted, Service, download, session, upload};

const STORE_METHOD: &str = "/HostBufferStore";
const STORE_METADATA: &str = "ifrt-proxy-grpc-host-buffer-store-metadata-bin";

/// The largest request, and so about the largest program. Protobuf itself stops at 2 GiB.
const MESSAGE_BYTES: usize = i32::MAX as usize;

/// What a client may send on one stream before we read it. Nothing else slows a client that runs
/// ahead, and each upload that waits for its turn holds this much here, so it is no more than
/// keeps two chunks of an upload under way.
const STREAM_WINDOW: u32 = 2 << 20;

/// Uploads that wait for their turn must never use up the window of the one whose turn it is.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

const MOST_CLIENTS: usize = 1024;

/// The most HTTP/2 frames of an upload that are passed on as one. The window bounds their bytes.
const FRAMES_AT_ONCE: usize = 16;

/// The body of an upload, on its way past tonic's decoder.
#[derive(Clone)]
struct SetAside(Arc<Mutex<Body>>);

fn set_upload_aside(mut request: hyper::Request<Body>) -> hyper::Request<Body> {
    if request.uri().path().ends_with(STORE_METHOD) {
        let body = std::mem::take(request.body_mut());
        request.extensions_mut().insert(SetAside(Arc::new(Mutex::new(body))));
    }
    request
}

impl SetAside {
    /// Each item is what has come of the host buffer, still in the memory that it was read to.
    fn into_chunks(self) -> impl Stream<Item = Result<Vec<Bytes>, Error>> {
        let (body, mut reader) = (std::mem::take(&mut *self.0.lock()), StoreBody::default());
        let broken =
            |status: Status| Error::invalid(format!("the upload broke off: {}", status.message()));
        body.into_data_stream().ready_chunks(FRAMES_AT_ONCE).map(move |frames| {
            let mut chunk = Vec::new();
            frames
                .into_iter()
                .try_for_each(|frame| reader.take(frame.map_err(broken)?, &mut chunk))?;
            Ok(chunk)
        })
    }
}

fn status(error: Error) -> Status {
    Status::new(tonic::Code::from_i32(error.code as i32), &*error.message)
}

impl Service {
    /// Serves connections that have been admitted.
    pub async fn serve(self, connections: mpsc::UnboundedReceiver<Accepted>) {
        let service = GrpcIfrtServiceServer::new(self).max_decoding_message_size(MESSAGE_BYTES);
        let served = tonic::transport::Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(STREAM_WINDOW / 2)
            .serve_with_incoming(
                service.map_request(set_upload_aside),
                UnboundedReceiverStream::new(connections).map(Ok::<_, Status>),
            );
        if let Err(error) = served.await {
            tracing::error!("the gRPC service has stopped: {error}");
        }
    }

    fn has_room(&self) -> Result<(), Error> {
        if self.driver.read(|core| core.sessions.len()) < MOST_CLIENTS {
            return Ok(());
        }
        Err(Error::new(
            Code::ResourceExhausted,
            format!("the cluster has its limit of {MOST_CLIENTS} clients"),
        ))
    }

    fn session(&self, secret: u64) -> Result<SessionId, Status> {
        let session = self.driver.read(|core| core.sessions.with_secret(secret));
        session.map_err(|_| Status::permission_denied("no open session has this id"))
    }
}

#[tonic::async_trait]
impl GrpcIfrtService for Service {
    type IfrtSessionStream = ReceiverStream<Result<proto::IfrtResponse, Status>>;
    type HostBufferLookupStream = BoxStream<'static, Result<HostBufferChunk, Status>>;

    async fn get_version(
        &self,
        request: Request<proto::GetVersionRequest>,
    ) -> Result<Response<proto::GetVersionResponse>, Status> {
        // The client retries in silence for minutes, so the reason must be said here too.
        let refused = |error: &Error| tracing::error!("refused a client: {error}");
        self.has_room().inspect_err(refused).map_err(status)?;
        let version = negotiate(request.get_ref()).inspect_err(refused).map_err(status)?;
        Ok(Response::new(proto::GetVersionResponse { version: Some(version) }))
    }

    async fn ifrt_session(
        &self,
        request: Request<Streaming<proto::IfrtRequest>>,
    ) -> Result<Response<Self::IfrtSessionStream>, Status> {
        self.has_room().map_err(status)?;
        let (peer, (sender, responses)) =
            (request.remote_addr(), mpsc::channel(session::UNREAD_RESPONSES));
        tokio::spawn(session::serve(self.clone(), peer, request.into_inner(), sender));
        Ok(Response::new(ReceiverStream::new(responses)))
    }

    async fn host_buffer_store(
        &self,
        request: Request<Streaming<HostBufferChunk>>,
    ) -> Result<Response<Empty>, Status> {
        let header =
            request.metadata().get_bin(STORE_METADATA).and_then(|value| value.to_bytes().ok());
        let proto::StoreMetadata { session_id, handle, buffer_size } =
            header.and_then(|bytes| Message::decode(bytes).ok()).ok_or_else(|| {
                Status::invalid_argument(format!("{STORE_METADATA} is missing or malformed"))
            })?;
        let size =
            u64::try_from(buffer_size).map_err(|_| Status::invalid_argument("a negative size"))?;
        let body = request.extensions().get::<SetAside>().expect("it is an upload's");
        let chunks = body.clone().into_chunks();
        let stored = upload::store(
            self.driver.clone(),
            self.session(session_id)?,
            Handle(handle),
            size,
            chunks,
        );
        // A task of its own sees a client that hangs up as an error, and is not just dropped.
        tokio::spawn(stored)
            .await
            .map_err(|_| Status::aborted("the server is stopping"))?
            .map_err(status)?;
        Ok(Response::new(Empty {}))
    }

    async fn host_buffer_lookup(
        &self,
        request: Request<HostBufferName>,
    ) -> Result<Response<Self::HostBufferLookupStream>, Status> {
        let HostBufferName { session_id, handle } = request.into_inner();
        let chunks =
            download::lookup(self.driver.clone(), self.session(session_id)?, Handle(handle));
        let chunks = chunks.await.map_err(status)?.map_ok(|data| HostBufferChunk { data });
        Ok(Response::new(chunks.map_err(status).boxed()))
    }

    async fn host_buffer_delete(
        &self,
        request: Request<HostBufferName>,
    ) -> Result<Response<Empty>, Status> {
        // The client does not wait for this call, so it may come after the session's end.
        let HostBufferName { session_id, handle } = request.into_inner();
        if let Ok(session) = self.session(session_id) {
            self.driver.update(|core| core.forget_download(session, Handle(handle)));
        }
        Ok(Response::new(Empty {}))
    }

    async fn host_buffer_read_from_disk(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Empty>, Status> {
        Err(Status::unimplemented(
            "byway takes no uploads through files: unset \
             IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_DIRECTORY",
        ))
    }
}

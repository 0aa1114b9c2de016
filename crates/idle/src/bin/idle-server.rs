//! An IFRT Proxy server with one device that answers at once, drops uploads and downloads ones.
//!
//! It prints its address, and serves one client until stdin closes. It runs no code of the client's.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceId};
use byway_ifrt::proto::grpc_ifrt_service_server::{GrpcIfrtService, GrpcIfrtServiceServer};
use byway_ifrt::proto::{self, Empty, HostBufferChunk, HostBufferName, ifrt_response};
use byway_ifrt::{
    Cluster, Device, ExecutableInfo, ProgramSource, Request, Responder, Response, result_spec,
};
use byway_protocol::{CHUNK_BYTES, Error, FIRST_SERVER_HANDLE, Handle, Result, WorkerId};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use rustc_hash::FxHashMap;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use tonic::transport::server::TcpIncoming;
use tonic::{Status, Streaming};

type Reply<T> = Result<tonic::Response<T>, Status>;

struct Service {
    shared: Arc<Shared>,
    ones: Bytes,
}

struct Shared {
    /// Gains a permit for each host buffer that has arrived whole.
    stored: Semaphore,
    /// The size of each download that has not been looked up.
    downloads: Mutex<FxHashMap<u64, usize>>,
}

struct Session {
    shared: Arc<Shared>,
    responder: Responder,
    sizes: FxHashMap<Handle, usize>,
    executables: FxHashMap<Handle, (ExecutableInfo, Vec<Arc<ArraySpec>>)>,
    unstored: u32,
    last_handle: u64,
}

impl Session {
    async fn answer(&mut self, wire: proto::IfrtRequest) -> proto::IfrtResponse {
        let (reply_to, request) = byway_ifrt::parse(wire);
        let response = match request {
            Request::Init => return self.init(reply_to),
            Request::Compile(source) => match self.compile(source) {
                Ok(handle) => Ok(Response::Executable(handle, &self.executables[&handle].0)),
                Err(error) => Err(error),
            },
            Request::Metadata(handle) => {
                Ok(Response::Executable(handle, &self.executables[&handle].0))
            }
            Request::DefaultLayout(dtype, rank) => Ok(Response::Layout(dtype, rank)),
            Request::Execute(run) if run.results.is_empty() => {
                let specs = self.executables[&run.executable].1.clone();
                let named: Vec<_> = specs.into_iter().map(|s| (self.new_handle(), s)).collect();
                self.sizes.extend(named.iter().map(|(handle, spec)| (*handle, size(spec))));
                let status = run.wants_status.then(|| self.new_handle());
                return self.responder.respond(reply_to, Ok(Response::FirstRun(&named, status)));
            }
            request => self.take(request).await.map(|()| Response::Done),
        };
        self.responder.respond(reply_to, response)
    }

    /// Keeps only the sizes of arrays, which downloads need.
    async fn take(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Execute(run) => {
                let sizes = self.executables[&run.executable].1.iter().map(|spec| size(spec));
                self.sizes.extend(run.results.into_iter().zip(sizes));
            }
            Request::Upload(uploads) => {
                for upload in uploads {
                    self.unstored += upload.parts.len() as u32;
                    self.sizes.insert(upload.result, size(&upload.spec));
                }
            }
            Request::Regroup { inputs, results, .. } => {
                let bytes = self.sizes[&inputs[0]];
                self.sizes.extend(results.into_iter().map(|result| (result, bytes)));
            }
            Request::Download { array, host_buffer, .. } => {
                self.shared.downloads.lock().await.insert(host_buffer.0, self.sizes[&array]);
            }
            Request::Wait(_) => {
                let arrived = self.shared.stored.acquire_many(std::mem::take(&mut self.unstored));
                arrived.await.expect("it is never closed").forget();
            }
            Request::Destruct(handles) => handles.iter().for_each(|h| _ = self.sizes.remove(h)),
            Request::Fail { error, .. } => return Err(error),
            _ => {}
        }
        Ok(())
    }

    fn init(&mut self, reply_to: byway_ifrt::ReplyTo) -> proto::IfrtResponse {
        let device = Device { id: DeviceId(0), kind: "cpu".into(), worker: WorkerId(0), slice: 0 };
        let (platform, platform_version) = ("cpu".into(), "idle".into());
        let (devices, attributes) = (vec![device], Default::default());
        let cluster = Cluster { platform, platform_version, devices, attributes };
        let mut answer = self.responder.respond(reply_to, Ok(Response::Init(&cluster, 1)));
        // Without byway's attributes the client package leaves the client as it is.
        if let Some(ifrt_response::Response::InitResponse(init)) = &mut answer.response {
            init.all_devices.iter_mut().for_each(|d| d.attributes = Some(Default::default()));
        }
        answer
    }

    fn compile(&mut self, source: ProgramSource) -> Result<Handle> {
        let ProgramSource::Xla { module, devices, .. } = source else {
            return Err(Error::invalid("this server takes only XLA programs"));
        };
        let compiled = Arc::new(byway_idle::describe(&module, devices.len()));
        let results = compiled.signature.results.iter();
        let results = results.map(|port| result_spec(&port.spec, None, &devices).map(Arc::new));
        let results = results.collect::<Result<_>>()?;
        let (name, handle) = (compiled.signature.name.clone(), self.new_handle());
        let info = ExecutableInfo { name, devices, compiled: Some(compiled), donated: Vec::new() };
        self.executables.insert(handle, (info, results));
        Ok(handle)
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        Handle(self.last_handle)
    }
}

fn size(spec: &ArraySpec) -> usize {
    spec.shape().elements() * spec.dtype().size()
}

#[tonic::async_trait]
impl GrpcIfrtService for Service {
    type IfrtSessionStream = BoxStream<'static, Result<proto::IfrtResponse, Status>>;
    type HostBufferLookupStream = BoxStream<'static, Result<HostBufferChunk, Status>>;

    async fn get_version(
        &self,
        request: tonic::Request<proto::GetVersionRequest>,
    ) -> Reply<proto::GetVersionResponse> {
        let version = byway_ifrt::negotiate(request.get_ref());
        let version = version.map_err(|error| Status::unimplemented(error.to_string()))?;
        Ok(proto::GetVersionResponse { version: Some(version) }.into())
    }

    async fn ifrt_session(
        &self,
        request: tonic::Request<Streaming<proto::IfrtRequest>>,
    ) -> Reply<Self::IfrtSessionStream> {
        let session = Session {
            shared: self.shared.clone(),
            responder: Responder::default(),
            sizes: FxHashMap::default(),
            executables: FxHashMap::default(),
            unstored: 0,
            last_handle: FIRST_SERVER_HANDLE,
        };
        let next = async |(mut session, mut requests): (Session, Streaming<_>)| {
            let answer = session.answer(requests.message().await.ok()??).await;
            Some((Ok(answer), (session, requests)))
        };
        Ok(stream::unfold((session, request.into_inner()), next).boxed().into())
    }

    async fn host_buffer_store(
        &self,
        request: tonic::Request<Streaming<HostBufferChunk>>,
    ) -> Reply<Empty> {
        let mut chunks = request.into_inner();
        while chunks.message().await?.is_some() {}
        self.shared.stored.add_permits(1);
        Ok(Empty {}.into())
    }

    async fn host_buffer_lookup(
        &self,
        request: tonic::Request<HostBufferName>,
    ) -> Reply<Self::HostBufferLookupStream> {
        let bytes = self.shared.downloads.lock().await.remove(&request.get_ref().handle);
        let (bytes, ones) = (bytes.ok_or_else(|| Status::not_found("no such"))?, self.ones.clone());
        let chunk = move |at: usize| ones.slice(..CHUNK_BYTES.min(bytes - at));
        let chunks = (0..bytes).step_by(CHUNK_BYTES).map(chunk);
        Ok(stream::iter(chunks).map(|data| Ok(HostBufferChunk { data })).boxed().into())
    }

    async fn host_buffer_delete(&self, _: tonic::Request<HostBufferName>) -> Reply<Empty> {
        Ok(Empty {}.into())
    }

    async fn host_buffer_read_from_disk(&self, _: tonic::Request<Empty>) -> Reply<Empty> {
        Err(Status::unimplemented("no uploads through files"))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("grpc://{}", listener.local_addr()?);
    let shared = Arc::new(Shared { stored: Semaphore::new(0), downloads: Mutex::default() });
    let ones = 1f32.to_le_bytes().repeat(CHUNK_BYTES / 4).into();
    let service = GrpcIfrtServiceServer::new(Service { shared, ones });
    let served = tonic::transport::Server::builder()
        .initial_stream_window_size(8 << 20)
        .initial_connection_window_size(i32::MAX as u32)
        .max_frame_size(1 << 20)
        .serve_with_incoming(service, TcpIncoming::from(listener).with_nodelay(Some(true)));
    let mut stdin = tokio::io::stdin();
    tokio::select! {
        served = served => Ok(served?),
        _ = stdin.read_u8() => Ok(()),
    }
}

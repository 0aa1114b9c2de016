//! Says no in a connection's own protocol. Nothing here touches the cluster.

use std::convert::Infallible;
use std::future::ready;

use bytes::Bytes;
use byway_protocol::Error;
use byway_transport::{Protocol, Stream};
use http_body_util::Empty;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::observe::web;

/// Answers every request with this error.
pub async fn refuse(protocol: Protocol, stream: Stream, why: Error) {
    if protocol == Protocol::Http {
        let is_encrypted = stream.is_encrypted();
        return web::answer(stream, false, |_| ready(web::refusal(&why, is_encrypted))).await;
    }
    let status = tonic::Status::new(tonic::Code::from_i32(why.code as i32), &*why.message);
    let service =
        service_fn(|_| ready(Ok::<_, Infallible>(status.clone().into_http::<Empty<Bytes>>())));
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.max_concurrent_streams(4).initial_connection_window_size(64 << 10);
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}

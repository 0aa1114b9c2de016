//! HTTP on the controller's port: the status page, metrics and health. Nothing here changes state.

mod access;

use std::convert::Infallible;

use bytes::Bytes;
use byway_protocol::{Code, Error, Result};
use byway_transport::Stream;
use futures_util::FutureExt;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};

use self::access::Visitor;
use super::{Observer, metrics};

const TEXT: &str = "text/plain; charset=utf-8";

/// The page shows names that users chose, so it may run and load only what comes from here.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; frame-ancestors 'none'";

type Page = Response<Full<Bytes>>;

/// Serves one connection. `standing` says why it has not been admitted, if so.
pub async fn serve(observer: &Observer, stream: Stream, standing: Result<()>) {
    let Some(visitor) = Visitor::new(&stream, standing) else { return };
    // An unauthenticated connection will soon be dropped, which must not hit a later request.
    answer(stream, visitor.is_admitted(), |request| respond(observer, &visitor, request)).await
}

/// Answers a connection's requests, or only its first.
pub async fn answer<F: Future<Output = Page>>(
    stream: Stream,
    keep_alive: bool,
    respond: impl Fn(Request<Incoming>) -> F,
) {
    let service = hyper::service::service_fn(|request| respond(request).map(Ok::<_, Infallible>));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(byway_transport::HANDSHAKE_TIMEOUT)
        .half_close(true);
    http.keep_alive(keep_alive).max_buf_size(64 << 10);
    if let Err(error) = http.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!("an HTTP connection broke off: {error}");
    }
}

/// The page that says why a request gets no other.
pub fn refusal(why: &Error, is_encrypted: bool) -> Page {
    let status = match why.code {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::BAD_GATEWAY,
    };
    let mut page = page((status, TEXT, format!("{why}\n").into()));
    if status == StatusCode::UNAUTHORIZED {
        // A browser must not ask for a password that it would send in the clear.
        let scheme = if is_encrypted { r#"Basic realm="byway""# } else { "Bearer" };
        page.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(scheme));
    }
    page
}

async fn respond(observer: &Observer, visitor: &Visitor, request: Request<Incoming>) -> Page {
    let path = request.uri().path();
    if let Err(why) = visitor.check(observer.driver.options(), path, request.headers()) {
        return refusal(&why, visitor.is_encrypted);
    }
    page(match *request.method() {
        Method::GET | Method::HEAD => resource(observer, path).await,
        _ => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n".into()),
    })
}

fn page((status, kind, body): (StatusCode, &'static str, Bytes)) -> Page {
    let response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::ALLOW, "GET, HEAD")
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::CONTENT_SECURITY_POLICY, POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    response.body(Full::new(body)).expect("the headers are constant")
}

async fn resource(observer: &Observer, path: &str) -> (StatusCode, &'static str, Bytes) {
    let (kind, body) = match path {
        "/" => ("text/html; charset=utf-8", include_str!("page.html").into()),
        "/page.css" => ("text/css; charset=utf-8", include_str!("page.css").into()),
        "/page.js" => ("text/javascript; charset=utf-8", include_str!("page.js").into()),
        "/status.json" => (
            "application/json",
            serde_json::to_vec(&observer.status().await).expect("it is plain data").into(),
        ),
        "/metrics" => (metrics::CONTENT_TYPE, metrics::render(observer.status().await).into()),
        "/healthz" | "/readyz" => {
            let (up, all) = (
                observer.driver.up_workers().len(),
                observer.driver.options().cluster.workers as usize,
            );
            // A liveness probe that failed with a worker would have the controller killed too.
            let status = match path == "/healthz" || up == all {
                true => StatusCode::OK,
                false => StatusCode::SERVICE_UNAVAILABLE,
            };
            return (status, TEXT, format!("{up} of {all} workers are up\n").into());
        }
        _ => {
            let text = "no such page: try /, /status.json, /metrics, /healthz or /readyz\n";
            return (StatusCode::NOT_FOUND, TEXT, text.into());
        }
    };
    (StatusCode::OK, kind, body)
}

//! Finds an S3 bucket's endpoint, region and credentials where the AWS tools find them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::signer::{HeaderMap, Method};
use object_store::{Certificate, ClientOptions, CredentialProvider};
use tokio::sync::Mutex;

use super::copy::PartCopier;
use super::http::{self, READ_TIMEOUT, WRITE_TIMEOUT};
use super::store::Store;
use super::{describe, no_credentials};

/// What the AWS tools assume when nothing names a region.
const DEFAULT_REGION: Region = Region::from_static("us-east-1");

/// Temporary credentials are renewed this long before they expire, or at half their life.
const RENEW_BEFORE: Duration = Duration::from_secs(5 * 60);

/// Where a bucket is and who may use it, for a library that would not find that out by itself.
pub struct S3Access {
    /// `None` for Amazon's own S3.
    pub endpoint: Option<String>,
    /// The bucket's region.
    pub region: String,
    /// Keys that are valid for some minutes at least.
    pub keys: Arc<AwsCredential>,
}

/// What [`connect`] has found out about a bucket.
pub struct Located {
    endpoint: Option<String>,
    region: String,
    credentials: Arc<Credentials>,
}

/// Asks the SDK's chain of providers, and keeps the answer while it is valid.
#[derive(Debug)]
struct Credentials {
    chain: SharedCredentialsProvider,
    cached: Mutex<Option<(Arc<AwsCredential>, Option<SystemTime>)>>,
}

/// Safe to cancel.
pub async fn connect(bucket: &str) -> io::Result<Store> {
    let bundle = ca_bundle()?;
    let roots = bundle.as_deref().map_or(Ok(Vec::new()), Certificate::from_pem_bundle);
    let roots = roots.map_err(describe)?;
    let options = |timeout| {
        let options = http::options("AWS_", timeout);
        roots.iter().cloned().fold(options, ClientOptions::with_root_certificate)
    };
    // The SDK's own chain would go on to ask the instance's metadata service.
    let configured = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new())
        .region()
        .await;
    let fallback = configured.clone().unwrap_or(DEFAULT_REGION);
    let sdk = load_sdk(fallback.clone(), bundle).await?;

    let settings = http::settings("AWS_");
    let builder =
        settings.fold(AmazonS3Builder::new(), |b, (key, value)| b.with_config(key, value));
    let mut builder = builder.with_bucket_name(bucket);
    let endpoint =
        [Key::S3Endpoint, Key::Endpoint].iter().find_map(|k| builder.get_config_value(k));
    let endpoint = endpoint.or_else(|| profile_endpoint(&sdk));
    let region = match (&endpoint, configured) {
        (Some(_), Some(region)) => region.to_string(),
        // The AWS tools follow a bucket to its own region, whichever one the user has set.
        (endpoint, _) => {
            let amazon = format!("https://s3.{fallback}.amazonaws.com");
            let endpoint = endpoint.as_deref().unwrap_or(&amazon);
            let found = bucket_region(endpoint, bucket, &options(READ_TIMEOUT)).await?;
            found.unwrap_or_else(|| fallback.to_string())
        }
    };
    if let Some(endpoint) = &endpoint {
        builder = builder.with_endpoint(check_endpoint(endpoint)?);
    }
    let chain = sdk.credentials_provider().expect("the default chain is loaded");
    let credentials = Arc::new(Credentials { chain, cached: Mutex::default() });
    let builder = builder.with_region(&region).with_credentials(credentials.clone());
    let build = |timeout| {
        let builder = builder.clone().with_client_options(options(timeout));
        builder.with_retry(http::retries(timeout)).build().map_err(describe)
    };
    let writes = build(WRITE_TIMEOUT)?;
    let copier = PartCopier::new(writes.clone(), bucket, http::client(&options(WRITE_TIMEOUT))?);
    let mut store = Store::new(build(READ_TIMEOUT)?, writes);
    store.copier = can_copy_parts(&builder).then_some(copier);
    store.s3 = Some(Located { endpoint, region, credentials });
    Ok(store)
}

impl Located {
    pub async fn access(&self) -> io::Result<S3Access> {
        let keys = self.credentials.get_credential().await.map_err(describe)?;
        Ok(S3Access { endpoint: self.endpoint.clone(), region: self.region.clone(), keys })
    }
}

/// Certificates to trust beside the system's.
fn ca_bundle() -> io::Result<Option<Vec<u8>>> {
    let path = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty());
    let read = |path| {
        let blame =
            |error| io::Error::other(format!("cannot read AWS_CA_BUNDLE {path:?}: {error}"));
        std::fs::read(&path).map_err(blame)
    };
    path.map(read).transpose()
}

async fn load_sdk(region: Region, bundle: Option<Vec<u8>>) -> io::Result<SdkConfig> {
    let trusted = bundle.into_iter().fold(TrustStore::default(), TrustStore::with_pem_certificate);
    let tls = TlsContext::builder().with_trust_store(trusted).build().map_err(io::Error::other)?;
    // The SDK's default client, but with the TLS that the rest of byway has.
    let client = Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder()
            .tls_provider(Provider::Rustls(CryptoMode::Ring))
            .tls_context(tls.clone())
            .proxy_config(ProxyConfig::from_env());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector.build()
    });
    Ok(aws_config::defaults(BehaviorVersion::latest())
        .http_client(client)
        .region(region)
        .load()
        .await)
}

/// The `endpoint_url` of the profile, or of S3 in its `services` section.
fn profile_endpoint(sdk: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL");
    sdk.service_config()?.load_config(key.profile("endpoint_url").build().ok()?)
}

/// object_store panics on an endpoint that is no URL.
fn check_endpoint(endpoint: &str) -> io::Result<&str> {
    let is_http = |url: reqwest::Url| matches!(url.scheme(), "http" | "https");
    match endpoint.parse().is_ok_and(is_http) && !endpoint.contains(char::is_whitespace) {
        true => Ok(endpoint),
        false => Err(io::Error::other(format!(
            "the endpoint must be a URL that begins with https:// or http://, not {endpoint:?}"
        ))),
    }
}

/// S3 names a bucket's region even when it refuses or redirects the request.
async fn bucket_region(
    endpoint: &str,
    bucket: &str,
    options: &ClientOptions,
) -> io::Result<Option<String>> {
    let url = format!("{}/{bucket}", check_endpoint(endpoint)?.trim_end_matches('/'));
    let answer = http::send(&http::client(options)?, Method::HEAD, &url, HeaderMap::new()).await;
    let (response, _) = answer.map_err(|e| io::Error::other(format!("cannot reach {url}: {e}")))?;
    let region = response.headers().get("x-amz-bucket-region");
    Ok(region.and_then(|region| region.to_str().ok()).filter(|r| !r.is_empty()).map(String::from))
}

/// These settings need headers on each part that only object_store can write.
fn can_copy_parts(builder: &AmazonS3Builder) -> bool {
    let customer_key = "aws_sse_customer_key_base64".parse().expect("object_store has this key");
    [Key::Checksum, customer_key].iter().all(|key| builder.get_config_value(key).is_none())
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        let now = SystemTime::now();
        if let Some((credential, renew_at)) = &*cached
            && renew_at.is_none_or(|at| now < at)
        {
            return Ok(credential.clone());
        }
        let found = self.chain.provide_credentials().await.map_err(no_credentials)?;
        let credential = Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(String::from),
        });
        let renew_at = found.expiry().map(|expiry| {
            expiry - RENEW_BEFORE.min(expiry.duration_since(now).unwrap_or_default() / 2)
        });
        *cached = Some((credential.clone(), renew_at));
        Ok(credential)
    }
}

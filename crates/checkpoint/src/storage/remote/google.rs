//! Finds the credentials for a Google Cloud Storage bucket where Google's own libraries do.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use google_cloud_auth::credentials::{AccessTokenCredentials, Builder};
use object_store::CredentialProvider;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey as Key};
use tokio::sync::OnceCell;

use super::http::{self, READ_TIMEOUT, WRITE_TIMEOUT};
use super::store::Store;
use super::{describe, no_credentials};

/// Application Default Credentials, which renew themselves. They are looked up at the first signed
/// request, since a public bucket needs none.
#[derive(Debug, Default)]
struct Credentials(OnceCell<AccessTokenCredentials>);

pub fn connect(bucket: &str) -> io::Result<Store> {
    let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
    let explicit = [Key::ServiceAccount, Key::ServiceAccountKey, Key::BearerToken];
    if explicit.iter().all(|key| builder.get_config_value(key).is_none()) {
        builder = builder.with_credentials(Arc::new(Credentials::default()));
    }
    let build = |timeout| {
        let builder = builder.clone().with_client_options(http::options("GOOGLE_", timeout));
        builder.with_retry(http::retries(timeout)).build().map_err(describe)
    };
    // Google copies an object of any size in one request, and has no way to copy a part.
    Ok(Store::new(build(READ_TIMEOUT)?, build(WRITE_TIMEOUT)?))
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        let find = async || Builder::default().build_access_token_credentials();
        let credentials = self.0.get_or_try_init(find).await.map_err(no_credentials)?;
        let bearer = credentials.access_token().await.map_err(no_credentials)?.token;
        Ok(Arc::new(GcpCredential { bearer }))
    }
}

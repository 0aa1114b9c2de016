//! What the members of a cluster know each other by: a token, and a certificate with its key.
//!
//! Whoever listens proves itself with the certificate, in TLS. Only then does whoever connects send
//! the token. The certificate signs itself and names no machine, so one file serves every host.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use byway_protocol::{Error, Result};
use nix::sys::statvfs::{FsFlags, fstatvfs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Stream;

/// The one name in every certificate.
const SERVER_NAME: &str = "byway";
const TOKEN_PREFIX: &str = "token:";
const SHORTEST_TOKEN: usize = 32;
const FILE_BYTES: u64 = 64 << 10;

/// The contents of a credentials file. Cheap to clone, and prints as its path alone.
#[derive(Clone)]
pub struct Credentials(Arc<Inner>);

struct Inner {
    path: PathBuf,
    token: String,
    certificate: String,
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

/// What a token allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    /// Everything, which includes running code on the workers.
    Use,
    /// Reading the status and the metrics.
    Watch,
}

impl Credentials {
    /// The text of a new file.
    pub fn generate() -> Result<String> {
        let failed = |why: &dyn fmt::Display| Error::invalid(format!("cannot make a key: {why}"));
        let mut token = [0; 32];
        getrandom::fill(&mut token).map_err(|error| failed(&error))?;
        let make = || {
            let key = rcgen::KeyPair::generate()?;
            let mut params = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?;
            params.distinguished_name.push(rcgen::DnType::CommonName, "byway cluster");
            params.use_authority_key_identifier_extension = true;
            params.is_ca = rcgen::IsCa::ExplicitNoCa;
            Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
        };
        let pem = make().map_err(|error: rcgen::Error| failed(&error))?;
        Ok(format!(
            "# byway credentials. Whoever can read this file can run code on the cluster.\n\
             {TOKEN_PREFIX} {}\n{pem}",
            blake3::Hash::from_bytes(token).to_hex()
        ))
    }

    /// Reads a file that holds what [`generate`](Self::generate) made, and that is private.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            let file = File::open(path).map_err(|error| error.to_string())?;
            (&file).take(FILE_BYTES).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
            let credentials = Self::parse(path, &String::from_utf8_lossy(&bytes))
                .map_err(|why| format!("{why}; `byway credentials create` makes such a file"))?;
            check_private(&file, path).map(|()| credentials)
        };
        read().map_err(|why| {
            Error::invalid(format!("cannot use {} as credentials: {why}", path.display()))
        })
    }

    /// No message may quote the text.
    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self, &'static str> {
        let token = text.lines().find_map(|line| line.strip_prefix(TOKEN_PREFIX));
        let token = token.ok_or("it has no token")?.trim().to_owned();
        if token.len() < SHORTEST_TOKEN {
            return Err("its token is too short");
        }
        let certificate =
            CertificateDer::from_pem_slice(text.as_bytes()).or(Err("it has no certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).or(Err("it has no key"))?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone()).or(Err("its certificate is damaged"))?;

        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds far faster"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let versions = [&rustls::version::TLS13];
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)
            .expect("ring has TLS 1.3")
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .or(Err("its key does not fit its certificate"))?;
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .expect("ring has TLS 1.3")
            .with_root_certificates(roots)
            .with_no_client_auth();

        let from_begin = text.lines().skip_while(|line| !line.contains("BEGIN CERTIFICATE"));
        let body = from_begin.take_while(|line| !line.contains("END CERTIFICATE"));
        let lines = body.chain(["-----END CERTIFICATE-----", ""]);
        Ok(Self(Arc::new(Inner {
            path: path.into(),
            token,
            certificate: lines.collect::<Vec<_>>().join("\n"),
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
        })))
    }

    /// The file that they were read from.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The certificate as PEM. It is no secret.
    pub fn certificate(&self) -> &str {
        &self.0.certificate
    }

    /// The token that grants [`Watch`](Grant::Watch). The real one cannot be found from it.
    pub fn monitoring_token(&self) -> String {
        let key = blake3::derive_key("byway monitoring token 1", self.0.token.as_bytes());
        blake3::Hash::from_bytes(key).to_hex().to_string()
    }

    /// What this token allows, if anything.
    pub fn grant(&self, token: &str) -> Option<Grant> {
        // Hashes are compared in constant time.
        let is = |own: &str| blake3::hash(own.as_bytes()) == blake3::hash(token.as_bytes());
        match (is(&self.0.token), is(&self.monitoring_token())) {
            (true, _) => Some(Grant::Use),
            (_, true) => Some(Grant::Watch),
            _ => None,
        }
    }

    pub(crate) fn token(&self) -> &str {
        &self.0.token
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> std::io::Result<Stream> {
        Ok(Stream::encrypted(self.0.acceptor.accept(Stream::buffered(socket)).await?.into()))
    }

    pub(crate) async fn connect(&self, socket: TcpStream) -> std::io::Result<Stream> {
        let name = ServerName::try_from(SERVER_NAME).expect("it is a valid name");
        Ok(Stream::encrypted(
            self.0.connector.connect(name, Stream::buffered(socket)).await?.into(),
        ))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Credentials").field(&self.0.path).finish()
    }
}

/// A container's secrets are on a read-only mount, where the mode is not the user's to choose.
fn check_private(file: &File, path: &Path) -> Result<(), String> {
    let mode = file.metadata().map_err(|error| error.to_string())?.mode() & 0o777;
    let is_read_only = || fstatvfs(file).is_ok_and(|fs| fs.flags().contains(FsFlags::ST_RDONLY));
    if mode & 0o066 == 0 || is_read_only() {
        return Ok(());
    }
    let path = path.display();
    Err(format!("other users may open it (its mode is {mode:04o}): run `chmod 600 {path}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Credentials, &'static str> {
        Credentials::parse(Path::new("file"), text)
    }

    #[test]
    fn each_token_grants_its_own_share() {
        let text = Credentials::generate().unwrap();
        let ours = parse(&text.replace('\n', "\r\n")).unwrap();
        let theirs = parse(&Credentials::generate().unwrap()).unwrap();
        assert_eq!(ours.grant(ours.token()), Some(Grant::Use));
        assert_eq!(ours.grant(&ours.monitoring_token()), Some(Grant::Watch));
        for token in [theirs.token(), &theirs.monitoring_token(), "", &ours.token()[1..]] {
            assert_eq!(ours.grant(token), None);
        }
        assert!(text.contains(ours.certificate()) && !ours.certificate().contains("KEY"));
        assert_eq!(format!("{ours:?}"), r#"Credentials("file")"#);
    }

    #[test]
    fn a_damaged_file_is_refused() {
        let (one, other) = (Credentials::generate().unwrap(), Credentials::generate().unwrap());
        let key_at = |text: &str| text.find("-----BEGIN PRIVATE").unwrap();
        let mixed = [&one[..key_at(&one)], &other[key_at(&other)..]].concat();
        assert_eq!(parse(&mixed).unwrap_err(), "its key does not fit its certificate");
        assert_eq!(parse(&one[..key_at(&one)]).unwrap_err(), "it has no key");
        assert_eq!(parse(&format!("token:\n{one}")).unwrap_err(), "its token is too short");
        assert_eq!(parse("").unwrap_err(), "it has no token");
    }
}

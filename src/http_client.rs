//! The one way that submeter makes outgoing connections.

use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub type Connector = HttpsConnector<HttpConnector>;

#[derive(Debug, thiserror::Error)]
#[error("cannot set up TLS: {0}; install the system's CA certificates, or name a file of them in SSL_CERT_FILE")]
pub struct TlsError(String);

/// Which certificates vouch for a server.
pub enum Trust<'a> {
    None,
    System,
    Pem(&'a [u8]),
}

impl Trust<'_> {
    /// Certificates are loaded only if they are needed, so plain HTTP works on a machine without any.
    pub fn for_url(url: &Url) -> Self {
        if url.is_tls() { Self::System } else { Self::None }
    }
}

pub fn connector(trust: Trust<'_>) -> Result<Connector, TlsError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // A token is a small frame, which Nagle's algorithm would hold back.
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of the time")]
    let builder = rustls::ClientConfig::builder();
    let mut roots = rustls::RootCertStore::empty();
    let builder = match trust {
        Trust::System => builder.with_native_roots().map_err(|error| TlsError(error.to_string()))?,
        Trust::Pem(pem) if roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten()).0 == 0 => {
            return Err(TlsError("the certificate file holds none in PEM".to_owned()));
        }
        Trust::Pem(_) | Trust::None => builder.with_root_certificates(roots),
    };
    Ok(HttpsConnectorBuilder::new()
        .with_tls_config(builder.with_no_client_auth())
        .https_or_http()
        .enable_http1()
        .wrap_connector(tcp))
}

/// The innermost cause. hyper's outer ones only say "client error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// An http or https address.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Url(pub Uri);

impl Url {
    pub fn is_tls(&self) -> bool {
        self.0.scheme() == Some(&Scheme::HTTPS)
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or(if self.is_tls() { 443 } else { 80 })
    }
}

impl std::str::FromStr for Url {
    type Err = String;
    fn from_str(typed: &str) -> Result<Self, String> {
        if typed.contains('@') {
            return Err("a URL must not hold a user name or password; for a model server, use api_key_env".to_owned());
        }
        let typed = typed.trim();
        let whole = if typed.contains("://") { typed.to_owned() } else { format!("http://{typed}") };
        let is_usable = |uri: &Uri| {
            let has_good_port =
                uri.port().is_some() || uri.authority().map(|authority| authority.as_str()) == uri.host();
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
                && has_good_port
        };
        let uri = whole.parse().ok().filter(is_usable);
        uri.map(Self)
            .ok_or_else(|| format!("{typed:?} is not an http or https URL; write it like http://127.0.0.1:8000"))
    }
}

impl TryFrom<String> for Url {
    type Error = String;
    fn try_from(typed: String) -> Result<Self, String> {
        typed.parse()
    }
}

impl std::fmt::Display for Url {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.to_string().trim_end_matches('/'))
    }
}

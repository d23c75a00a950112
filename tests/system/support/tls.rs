use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

/// Puts TLS for `localhost` in front of a server. Returns the new address, and its certificate as PEM.
pub fn behind_tls(server: SocketAddr) -> (SocketAddr, String) {
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    #[expect(deprecated, reason = "the product is built with ring too")]
    let builder = ServerConfig::builder().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![own.cert.der().clone()], own.signing_key.into()).unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let (acceptor, runtime) = (TlsAcceptor::from(Arc::new(config)), super::runtime());
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((socket, _)) = listener.accept().await {
                let handshake = acceptor.accept(socket);
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(server).await?).await
                });
            }
        });
    });
    (address, own.cert.pem())
}

//! Accepts clients over HTTP/1.1 and HTTP/2, and lets them finish when the process stops.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceBuilder;

use super::Proxy;

/// It bounds a request's head, and what a connection keeps of a large body's buffers.
const LARGEST_HEAD: usize = 32 << 10;
const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Shutdown {
    /// Accept no more, and close each connection once it is idle.
    pub drain: CancellationToken,
    /// Drop the connections that are left.
    pub force: CancellationToken,
    pub connections: TaskTracker,
}

pub async fn serve(listener: TcpListener, proxy: Arc<Proxy>, shutdown: Shutdown) {
    let (mut builder, timeout) = (auto::Builder::new(TokioExecutor::new()), proxy.limits.client_timeout.0);
    // Half-close stays off, so that a client that leaves cancels its work.
    builder.http1().timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(LARGEST_HEAD);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(timeout)
        .max_header_list_size(LARGEST_HEAD as u32)
        .max_concurrent_streams(1024);
    let builder = Arc::new(builder);
    while let Some(accepted) = shutdown.drain.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => drop(shutdown.connections.spawn(connection(
                stream,
                Arc::clone(&builder),
                Arc::clone(&proxy),
                shutdown.clone(),
            ))),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                // Out of descriptors, accept fails at once and would spin.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ACCEPT_ERROR).await;
            }
        }
    }
}

async fn connection(
    stream: TcpStream,
    builder: Arc<auto::Builder<TokioExecutor>>,
    proxy: Arc<Proxy>,
    shutdown: Shutdown,
) {
    stream.set_nodelay(true).ok();
    let (has_asked, timeout) = (Arc::new(AtomicBool::new(false)), proxy.limits.client_timeout.0);
    let asked = Arc::clone(&has_asked);
    let service = ServiceBuilder::new()
        .map_request(move |request| {
            asked.store(true, Ordering::Relaxed);
            request
        })
        .service_fn(move |request| {
            // Boxed, or a connection would keep room for it while it streams or idles.
            let response = Box::pin(Arc::clone(&proxy).handle(request));
            async { Ok::<_, Infallible>(response.await) }
        });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
    // hyper sets no timeout while it finds out which version a client speaks.
    let silence = async {
        tokio::time::sleep(timeout).await;
        if has_asked.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = silence => return,
        () = shutdown.drain.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    shutdown.force.run_until_cancelled(connection).await;
}

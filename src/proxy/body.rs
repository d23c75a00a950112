//! A response's body, and the bounded buffer between a server's stream and a client that reads slowly.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::Full;
use hyper::body::Incoming;
use parking_lot::Mutex;
use pin_project::pin_project;

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error(transparent)]
    Upstream(#[from] hyper::Error),
    #[error("the stream did not reach its end")]
    Broken,
}

#[pin_project(project = Projected)]
pub enum Body {
    Whole(#[pin] Full<Bytes>),
    Passed(#[pin] Incoming),
    /// Its length is unknown and it never claims to be at its end, or hyper would drop the trailers.
    Metered(Outlet),
}

impl Body {
    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self::Whole(Full::new(bytes.into()))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match self.project() {
            Projected::Whole(body) => body.poll_frame(context).map_err(|never| match never {}),
            Projected::Passed(body) => body.poll_frame(context).map_err(BodyError::from),
            Projected::Metered(outlet) => outlet.poll(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(body) => body.is_end_stream(),
            Self::Passed(body) => body.is_end_stream(),
            Self::Metered(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(body) => body.size_hint(),
            Self::Passed(body) => body.size_hint(),
            Self::Metered(_) => SizeHint::default(),
        }
    }
}

#[derive(Default)]
struct Pipe {
    frames: VecDeque<Frame<Bytes>>,
    bytes: usize,
    end: Option<End>,
    client_has_left: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
    departure: Option<Waker>,
}

#[derive(Clone, Copy)]
enum End {
    Clean,
    /// `flushed` once hyper has had a turn to send what came before. It discards that on an error.
    Broken {
        flushed: bool,
    },
}

pub struct Inlet(Arc<Mutex<Pipe>>);
pub struct Outlet(Arc<Mutex<Pipe>>);

pub fn pipe() -> (Inlet, Outlet) {
    let pipe = Arc::<Mutex<Pipe>>::default();
    (Inlet(Arc::clone(&pipe)), Outlet(pipe))
}

impl Inlet {
    pub fn send(&self, bytes: Bytes) {
        self.change(|pipe| {
            pipe.bytes += bytes.len();
            pipe.frames.push_back(Frame::data(bytes));
        });
    }

    /// Bytes that the client has yet to take.
    pub fn backlog(&self) -> usize {
        self.0.lock().bytes
    }

    /// An inlet that is dropped without this breaks the stream, so a cut one never looks whole.
    pub fn finish(self, trailers: Option<HeaderMap>) {
        self.change(|pipe| {
            pipe.frames.extend(trailers.map(Frame::trailers));
            pipe.end = Some(End::Clean);
        });
    }

    /// Ready when the client has left, or has taken enough to bring the backlog within `bytes`.
    pub fn poll_backlog_within(&self, context: &Context<'_>, bytes: usize) -> Poll<()> {
        let mut pipe = self.0.lock();
        if pipe.client_has_left || pipe.bytes <= bytes {
            return Poll::Ready(());
        }
        pipe.writer = Some(context.waker().clone());
        Poll::Pending
    }

    pub fn poll_client_left(&self, context: &Context<'_>) -> Poll<()> {
        let mut pipe = self.0.lock();
        if pipe.client_has_left {
            return Poll::Ready(());
        }
        if pipe.departure.as_ref().is_none_or(|waker| !waker.will_wake(context.waker())) {
            pipe.departure = Some(context.waker().clone());
        }
        Poll::Pending
    }

    /// Frees the backlog of a client that will not get the rest anyway.
    pub fn discard(&self) {
        self.change(|pipe| pipe.frames = VecDeque::new());
    }

    fn change(&self, change: impl FnOnce(&mut Pipe)) {
        let mut pipe = self.0.lock();
        change(&mut pipe);
        pipe.reader.take().into_iter().for_each(Waker::wake);
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        self.change(|pipe| pipe.end = pipe.end.or(Some(End::Broken { flushed: false })));
    }
}

impl Outlet {
    fn poll(&self, context: &Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let mut pipe = self.0.lock();
        if let Some(frame) = pipe.frames.pop_front() {
            pipe.bytes -= frame.data_ref().map_or(0, Bytes::len);
            pipe.writer.take().into_iter().for_each(Waker::wake);
            return Poll::Ready(Some(Ok(frame)));
        }
        match pipe.end {
            Some(End::Clean) => return Poll::Ready(None),
            Some(End::Broken { flushed: true }) => return Poll::Ready(Some(Err(BodyError::Broken))),
            Some(End::Broken { flushed: false }) => {
                pipe.end = Some(End::Broken { flushed: true });
                context.waker().wake_by_ref();
            }
            None => pipe.reader = Some(context.waker().clone()),
        }
        Poll::Pending
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        let mut pipe = self.0.lock();
        pipe.client_has_left = true;
        [pipe.writer.take(), pipe.departure.take()].into_iter().flatten().for_each(Waker::wake);
    }
}

//! Runs blocking queries one at a time, on a thread of their own.

use std::io;

use tokio::sync::{OnceCell, mpsc, oneshot};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error("cannot start a thread for queries: {0}; raise the limit on this process's threads")]
    Thread(#[from] io::Error),
    #[error("the thread for queries has died, as the log says; start submeter again")]
    Died,
}

/// A queue of queries. However many clients ask, they delay no token, take at most one core, and hang at most one thread.
///
/// It does not use tokio's pool of blocking threads. The allocator keeps freed memory for the thread that used it, so
/// each thread of a pool would come to hold as much as the largest query takes.
#[derive(Default)]
pub struct QueryQueue {
    /// The thread starts with the first query, and ends when this is dropped.
    jobs: OnceCell<mpsc::Sender<Job>>,
}

impl QueryQueue {
    /// Runs `query` after those that came before it, unless its caller has left by then.
    pub async fn run<T: Send + 'static>(&self, query: impl FnOnce() -> T + Send + 'static) -> Result<T, QueueError> {
        let jobs = self.jobs.get_or_try_init(async || start_thread()).await?;
        let (caller, answer) = oneshot::channel();
        let job = move || {
            if !caller.is_closed() {
                caller.send(query()).ok();
            }
        };
        jobs.send(Box::new(job)).await.map_err(|_| QueueError::Died)?;
        answer.await.map_err(|_| QueueError::Died)
    }
}

fn start_thread() -> io::Result<mpsc::Sender<Job>> {
    // The other jobs wait with their callers, so those that are given up do not pile up behind one that hangs.
    let (sender, mut jobs) = mpsc::channel::<Job>(1);
    std::thread::Builder::new().name("query".to_owned()).spawn(move || {
        while let Some(job) = jobs.blocking_recv() {
            job();
        }
    })?;
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use futures_util::FutureExt;
    use futures_util::future::try_join_all;
    use itertools::Itertools;

    use super::*;

    #[tokio::test]
    async fn queries_asked_at_once_share_one_thread_that_is_not_the_callers() {
        let queue = QueryQueue::default();
        let threads = try_join_all((0..20).map(|_| queue.run(|| thread::current().id()))).await.unwrap();
        assert_ne!(*threads.iter().all_equal_value().unwrap(), thread::current().id());
    }

    #[tokio::test]
    async fn a_query_whose_caller_left_while_it_waited_is_not_run() {
        let (queue, (started, has_started)) = (QueryQueue::default(), oneshot::channel());
        let (release, released) = std::sync::mpsc::channel();
        let slow = queue.run(move || started.send(()).map(|()| released.recv()));
        let (ran, runs) = std::sync::mpsc::channel();
        let leave = async {
            has_started.await.unwrap();
            for ran in vec![ran; 3] {
                assert!(queue.run(move || ran.send(())).now_or_never().is_none());
            }
            release.send(()).unwrap();
        };
        tokio::join!(slow, leave).0.unwrap().unwrap().unwrap();
        assert_eq!(queue.run(|| 7).await.unwrap(), 7);
        assert_eq!(runs.iter().count(), 0);
    }
}

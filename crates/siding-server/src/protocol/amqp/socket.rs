//! The I/O layer of a connection: its socket, its timer and its heartbeats.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::{
    AmqpState,
    codec::{self, Writer, method},
    connection::Connection,
    error::AmqpError,
};
use crate::net::listen::{ClientStream, HANDSHAKE_TIMEOUT};

const INITIAL_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 256 << 10;
/// How long a client has to respond to connection.close, or to read the remaining output.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest tick interval. A tick frees the buffers of an idle connection.
const MAX_TICK_INTERVAL: Duration = Duration::from_secs(30);

/// Returns the longest tick interval, and the idle time after which a heartbeat is due. A write is detected up to one
/// tick late, so a quarter of `heartbeat_timeout` sends a frame about every half of it, as clients expect.
fn get_heartbeat_interval(heartbeat_timeout: Duration) -> Duration {
    heartbeat_timeout / 4
}

/// Returns how long a client may send nothing before it is disconnected. AMQP allows two heartbeat periods, and the
/// additional half is a margin for a late heartbeat.
fn get_read_timeout(heartbeat_timeout: Duration) -> Duration {
    heartbeat_timeout * 5 / 2
}

enum WakeReason {
    Input,
    /// Events were processed or output was written.
    Progress,
    Tick,
    Shutdown,
}

struct SocketDriver {
    stream: ClientStream,
    connection: Connection,
    input: BytesMut,
    read_size: usize,
    /// Whether `input` may contain complete frames that the connection could not accept.
    has_unprocessed_frames: bool,
    needs_flush: bool,
    /// These flags avoid reading the clock at every read and write.
    has_read_since_tick: bool,
    has_written_since_tick: bool,
    last_read_at: Instant,
    last_write_at: Instant,
}

/// Runs one connection until it has ended and its resources are released.
pub async fn serve_connection(state: Arc<AmqpState>, stream: ClientStream) {
    let shutdown_token = state.shutdown.token.child_token();
    let mut shutdown_signal = pin!(shutdown_token.cancelled());
    let mut driver = SocketDriver::new(state, stream);
    // One timer serves as the handshake timeout, then as the tick, then as the close timeout.
    let mut timer = pin!(sleep_until(Instant::now() + HANDSHAKE_TIMEOUT));
    let mut tick_interval = None;
    while !driver.connection.is_ended() {
        let wake_reason = poll_fn(|task_context| {
            if driver.connection.get_session().is_some() && shutdown_signal.as_mut().poll(task_context).is_ready() {
                return Poll::Ready(Ok(WakeReason::Shutdown));
            }
            if timer.as_mut().poll(task_context).is_ready() {
                return Poll::Ready(Ok(WakeReason::Tick));
            }
            driver.poll_io(task_context)
        });
        match wake_reason.await {
            Ok(WakeReason::Input) => {
                driver.connection.handle_input(&mut driver.input).await;
                driver.has_unprocessed_frames = !driver.connection.can_accept_input();
            }
            Ok(WakeReason::Progress) => {}
            Ok(WakeReason::Shutdown) => {
                let error = AmqpError::connection_forced("broker forced connection closure with reason 'shutdown'");
                driver.connection.close_with_error(&error, method::NONE);
            }
            Ok(WakeReason::Tick) => {
                let is_alive = driver.handle_tick();
                if !is_alive {
                    break;
                }
                timer.as_mut().reset(Instant::now() + tick_interval.unwrap_or(MAX_TICK_INTERVAL));
            }
            Err(error) => {
                tracing::debug!(%error, "an AMQP connection was lost");
                break;
            }
        }
        let new_tick_interval = driver.get_tick_interval();
        if new_tick_interval != tick_interval {
            tick_interval = new_tick_interval;
            timer.as_mut().reset(Instant::now() + tick_interval.unwrap_or(CLOSE_TIMEOUT));
        }
        if driver.connection.needs_cleanup() {
            Box::pin(driver.connection.run_cleanup()).await;
        }
    }

    let is_socket_usable = driver.connection.is_ended();
    driver.connection.handle_disconnect();
    Box::pin(driver.connection.run_cleanup()).await;
    if is_socket_usable {
        // The connection has ended, so a client that does not read its remaining output loses nothing else.
        drop(timeout(CLOSE_TIMEOUT, driver.flush_and_shut_down()).await);
    }
}

impl SocketDriver {
    fn new(state: Arc<AmqpState>, stream: ClientStream) -> Self {
        let now = Instant::now();
        Self {
            stream,
            connection: Connection::new(state),
            input: BytesMut::new(),
            read_size: INITIAL_READ_BYTES,
            has_unprocessed_frames: false,
            needs_flush: false,
            has_read_since_tick: false,
            has_written_since_tick: false,
            last_read_at: now,
            last_write_at: now,
        }
    }

    /// Returns `None` unless the connection is open.
    fn get_tick_interval(&mut self) -> Option<Duration> {
        let session = self.connection.get_session()?;
        let mut tick_interval = session.get_tick_interval().unwrap_or(MAX_TICK_INTERVAL);
        let heartbeat_timeout = session.context.parameters.heartbeat_timeout;
        if !heartbeat_timeout.is_zero() {
            tick_interval = tick_interval.min(get_heartbeat_interval(heartbeat_timeout));
        }
        Some(tick_interval)
    }

    /// Sends a heartbeat if one is due, and frees idle buffers. Returns false after a heartbeat, handshake or close
    /// timeout.
    fn handle_tick(&mut self) -> bool {
        let now = Instant::now();
        let can_accept_input = self.connection.can_accept_input();
        let mut output = std::mem::take(&mut self.connection.output);
        let Some(session) = self.connection.get_session() else { return false };
        session.handle_tick(&mut output);
        let heartbeat_timeout = session.context.parameters.heartbeat_timeout;

        // While flow control stops the server from reading, the absence of input says nothing about the client.
        let is_input_paused = !can_accept_input && output.is_empty();
        if std::mem::take(&mut self.has_read_since_tick) || is_input_paused {
            self.last_read_at = now;
        } else if self.input.is_empty() {
            self.input = BytesMut::new();
            self.read_size = INITIAL_READ_BYTES;
        }
        if std::mem::take(&mut self.has_written_since_tick) {
            self.last_write_at = now;
        } else if output.is_empty() {
            output = BytesMut::new();
            if !heartbeat_timeout.is_zero() && now - self.last_write_at >= get_heartbeat_interval(heartbeat_timeout) {
                output.put_frame(codec::HEARTBEAT_FRAME, 0, |_| {});
            }
        }
        self.connection.output = output;
        heartbeat_timeout.is_zero() || now - self.last_read_at < get_read_timeout(heartbeat_timeout)
    }

    /// Processes events, writes output and reads input, as far as each is possible without waiting.
    fn poll_io(&mut self, task_context: &mut Context<'_>) -> Poll<io::Result<WakeReason>> {
        let has_processed_events = self.connection.poll_events(task_context);
        let has_written = self.try_write_output(task_context)?;
        let can_accept_input = self.connection.can_accept_input();
        if can_accept_input && self.has_unprocessed_frames {
            return Poll::Ready(Ok(WakeReason::Input));
        }
        // Some input is read even if it cannot be processed yet, so that the disconnect of a blocked client is detected.
        let should_read = can_accept_input || self.input.len() < MAX_READ_BYTES;
        if should_read && self.try_read_input(task_context)? {
            return Poll::Ready(Ok(WakeReason::Input));
        }
        if has_processed_events || has_written { Poll::Ready(Ok(WakeReason::Progress)) } else { Poll::Pending }
    }

    /// Returns whether any bytes were written.
    fn try_write_output(&mut self, task_context: &mut Context<'_>) -> io::Result<bool> {
        let mut has_written = false;
        while !self.connection.output.is_empty() {
            match poll_write_buf(Pin::new(&mut self.stream), task_context, &mut self.connection.output)? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(_) => has_written = true,
                Poll::Pending => break,
            }
        }
        self.has_written_since_tick |= has_written;
        self.needs_flush |= has_written;
        if self.needs_flush && Pin::new(&mut self.stream).poll_flush(task_context)?.is_ready() {
            self.needs_flush = false;
        }
        Ok(has_written)
    }

    /// Returns whether any bytes were read.
    fn try_read_input(&mut self, task_context: &mut Context<'_>) -> io::Result<bool> {
        if self.input.capacity() - self.input.len() < self.read_size / 2 {
            self.input.reserve(self.read_size);
        }
        match poll_read_buf(Pin::new(&mut self.stream), task_context, &mut self.input)? {
            // The frames that the client sent before its disconnect are still processed, unless that could take forever.
            Poll::Ready(0) if self.has_unprocessed_frames && !self.is_blocked() => Ok(false),
            Poll::Ready(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Poll::Ready(byte_count) => {
                self.has_read_since_tick = true;
                self.read_size = self.read_size.max(byte_count * 2).min(MAX_READ_BYTES);
                Ok(true)
            }
            Poll::Pending => Ok(false),
        }
    }

    fn is_blocked(&mut self) -> bool {
        self.connection.get_session().is_some_and(|session| session.context.publishes.flow_control.is_blocked())
    }

    async fn flush_and_shut_down(&mut self) -> io::Result<()> {
        self.stream.write_all(&self.connection.output).await?;
        self.stream.shutdown().await
    }
}

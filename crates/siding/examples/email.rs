//! Sends email with retries: a temporary SMTP error is retried, and an invalid address is dead-lettered.
//!
//!     cargo run --example email

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use siding::{Attempt, Backoff, BoxError, Json, Message, Outcome, Siding, State};

#[derive(Serialize, Deserialize)]
struct Email {
    to: String,
    subject: String,
}

/// A fake SMTP client. It returns SMTP reply codes, and a temporary error for its first two calls.
#[derive(Default)]
struct Mailer {
    call_count: AtomicU32,
}

impl Mailer {
    async fn submit_email(&self, email: &Email) -> u16 {
        match self.call_count.fetch_add(1, Ordering::Relaxed) {
            ..2 => 451,
            _ if !email.to.contains('@') => 553,
            _ => 250,
        }
    }
}

async fn send_email(
    Json(email): Json<Email>,
    State(mailer): State<Arc<Mailer>>,
    Attempt(attempt): Attempt,
) -> Result<Outcome, BoxError> {
    match mailer.submit_email(&email).await {
        250 => {
            println!("sent {:?} to {} on attempt {attempt}", email.subject, email.to);
            Ok(Outcome::Done)
        }
        code @ 400..500 => Err(format!("the mail server is busy ({code})").into()),
        code => Ok(Outcome::reject(format_args!("{} was refused ({code})", email.to))),
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let siding = Siding::open("memory").await?;
    let backoff =
        Backoff::Exponential { first: Duration::from_millis(100), factor: 2.0, max: Duration::from_secs(600) };
    // The provider allows 10 emails per second. The rate limit applies across all workers.
    let emails = siding.queue("emails").backoff(backoff).max_redeliveries(8).rate(10, Duration::from_secs(1)).await?;

    // With the dedupe key, a form that is submitted twice sends one email.
    for to in ["sales@example.com", "sales@example.com", "support@example.com", "not an address"] {
        let welcome = Email { to: to.into(), subject: "Welcome".into() };
        emails.push(Message::json(&welcome)?.dedupe(format!("welcome {to}"))).await?;
    }
    emails.worker(send_email).state(Arc::new(Mailer::default())).start();
    emails.drain().await?;

    for letter in emails.dead_letters().list().await?.messages {
        println!("dead letter: {}", letter.get_last_error().unwrap_or_default());
    }
    Ok(siding.close().await?)
}

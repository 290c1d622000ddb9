//! The JSON form of an error.

use crate::{Error, Limit};

wire_struct! {
    /// The error of a request, or of one item in it.
    Problem {
        /// A human-readable description.
        error: String,
        /// A machine-readable error code.
        code?: String,
        /// For `full`, the limit that was reached.
        limit?: Option<Limit>,
        /// For `too_large`, the message's size.
        size?: Option<u64>,
        /// For `too_large`, the largest size accepted.
        max_size?: Option<u64>,
        /// For a replay or discard that stopped early, the number of messages that it had changed.
        count?: u64,
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let mut problem = Self { error: error.to_string(), code: error.get_code().to_owned(), ..Self::default() };
        let mut cause = &error;
        if let Error::Partial { count, cause: partial_cause } = &error {
            problem.count = *count;
            cause = partial_cause;
        }
        match *cause {
            Error::Full(limit) => problem.limit = Some(limit),
            Error::TooLarge { size, limit } => {
                problem.size = Some(size);
                problem.max_size = Some(limit);
            }
            _ => {}
        }
        problem
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        let mut text = problem.error;
        // The text of a partial error is its count, a colon and its cause.
        if problem.count > 0
            && let Some((_, cause)) = text.split_once(": ")
        {
            text = cause.to_owned();
        }
        let cause = match (problem.code.as_str(), problem.limit, problem.size.zip(problem.max_size)) {
            ("full", Some(limit), _) => Self::Full(limit),
            ("too_large", _, Some((size, limit))) => Self::TooLarge { size, limit },
            (code, ..) => Self::from_code(code, text),
        };
        cause.with_partial_count(problem.count)
    }
}

//! Compiles the Rust code blocks of the README and the manual as doctests.
//!
//! This is a separate crate because a published package cannot include files outside its directory.

macro_rules! include_pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

include_pages! {
    readme: "README.md",
    console: "docs/console.md",
    jobs: "docs/jobs.md",
    library: "docs/library.md",
    postgres: "docs/postgres.md",
    sqs: "docs/sqs.md",
}

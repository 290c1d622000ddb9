//! Conformance tests: each behaviour is written once and runs on every kind of store.

/// Declares each behaviour as a function, with a module of the same name that has one test per kind of store.
/// rustfmt does not format the macro's input, so keep its lines within 120 columns.
macro_rules! behaviours {
    ($(async fn $name:ident($context:ident) $body:block)*) => {$(
        #[allow(unused_mut)]
        async fn $name(mut $context: $crate::support::TestContext) $body

        mod $name {
            on_every_store!(super::$name);
        }
    )*};
}

mod catalog;
mod dead_letters;
mod flow;
mod inspect;
mod order;
mod push;
mod replay;
mod schedules;
mod settle;

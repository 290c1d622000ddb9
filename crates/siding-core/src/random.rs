/// Returns a cryptographically secure random number from the operating system.
pub fn generate_random_u64() -> u64 {
    getrandom::u64().expect("the operating system provides random numbers")
}

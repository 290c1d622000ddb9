//! Child processes that terminate when this process exits.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::process::CommandExt,
    path::PathBuf,
};

/// The first argument that makes this executable exec another program; see [`build_dependent_command`].
pub const EXEC_DEPENDENT_ARGUMENT: &str = "--become-dependent";

/// Builds a command that runs `program` in its own process group. On Linux, it receives SIGTERM when this process
/// exits, even after SIGKILL.
///
/// The parent-death signal must be set between fork and exec, and `pre_exec` is unsafe. So the child starts as this
/// executable, and calls [`exec_dependent_command`].
pub fn build_dependent_command(
    program: &OsStr,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> io::Result<tokio::process::Command> {
    // `/proc/self/exe` stays valid after an upgrade has replaced the executable.
    let executable = if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
    let mut command = tokio::process::Command::new(executable);
    command.arg(EXEC_DEPENDENT_ARGUMENT).arg(program).args(arguments).process_group(0).env_remove("SIDING_TOKEN");
    Ok(command)
}

/// Sets the parent-death signal, and replaces this process with `command`. Returns only on failure.
pub fn exec_dependent_command(command: Vec<OsString>) -> anyhow::Error {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM)) {
        eprintln!("warning: the command will keep running if siding is killed: PR_SET_PDEATHSIG failed: {error}");
    }
    let Some((program, arguments)) = command.split_first() else {
        return anyhow::anyhow!("{EXEC_DEPENDENT_ARGUMENT} requires a command");
    };
    anyhow::Error::new(std::process::Command::new(program).args(arguments).exec())
        .context(format!("cannot run {}", program.display()))
}

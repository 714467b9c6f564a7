fn main() -> std::process::ExitCode {
    cryptfs::cli::mount_main()
}

fn main() -> std::process::ExitCode {
    cryptfs::cli::main()
}

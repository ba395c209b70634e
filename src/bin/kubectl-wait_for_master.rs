fn main() -> std::process::ExitCode {
    wait_for_master::operator::cli::why::main()
}

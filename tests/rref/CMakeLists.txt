tensorcall_add_test(ledger_tests SOURCES ledger_test.cpp NO_TORCH)

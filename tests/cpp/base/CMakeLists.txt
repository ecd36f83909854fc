shunter_test(base USES shunter_base)

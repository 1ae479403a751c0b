#pragma once

// Durations, clocks and their literals. In libstdc++, all of <chrono> also brings <format> and the
// calendar, which take longer to parse than all of tensorcall's headers together.
#if __has_include(<bits/chrono.h>)
#include <bits/chrono.h>
#else
#include <chrono>
#endif

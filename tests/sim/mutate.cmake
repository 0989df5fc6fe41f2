# Writes OUTPUT: the file SOURCE, with the text of OUTPUT.old replaced by that of OUTPUT.new.
file(READ ${SOURCE} text)
file(READ ${OUTPUT}.old old)
file(READ ${OUTPUT}.new new)
string(FIND "${text}" "${old}" first)
string(FIND "${text}" "${old}" last REVERSE)
if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "${SOURCE} must hold `${old}` exactly once, for the simulator to change it "
        "in a copy: bring tests/sim/CMakeLists.txt up to date")
endif()
string(REPLACE "${old}" "${new}" text "${text}")
file(WRITE ${OUTPUT} "${text}")

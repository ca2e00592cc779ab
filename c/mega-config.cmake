# For find_package(mega), which then has the target mega::mega.
if(NOT TARGET mega::mega)
    get_filename_component(mega_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
    add_library(mega::mega SHARED IMPORTED)
    set_target_properties(mega::mega PROPERTIES
        IMPORTED_LOCATION "${mega_prefix}/lib/libmega.so"
        INTERFACE_INCLUDE_DIRECTORIES "${mega_prefix}/include")
    unset(mega_prefix)
endif()

# Adds loader.c to llama-server without a change to llama.cpp's source. cmake includes this file
# before that target exists, so the work is deferred.

function(stoker_add_loader)
    target_sources(llama-server PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/loader.c")
    # With -rdynamic, the kernels find ggml's functions in the program.
    set_property(TARGET llama-server APPEND PROPERTY LINK_OPTIONS -rdynamic LINKER:--wrap=main)
    set_property(TARGET llama-server APPEND PROPERTY LINK_LIBRARIES ${CMAKE_DL_LIBS})
endfunction()

if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    cmake_language(DEFER CALL stoker_add_loader)
endif()

"""The plugins that come with profd. They are entry points, like anyone else's."""
